"""Gives an error the words that torch would have chosen, had we not set its anomaly flag."""

from torchblame._extension import C

_WITH_FLAG = (
    " Hint: the backtrace further above shows the operation that failed to compute its gradient."
    " The variable in question was changed in there or anywhere later. Good luck!"
)
_WITHOUT_FLAG = (
    " Hint: enable anomaly detection to find the operation that failed to compute its gradient,"
    " with torch.autograd.set_detect_anomaly(True, check_nan=False)."
)


def restore_hint(error: BaseException) -> None:
    is_programs_flag, _ = C.torch_switch()
    if type(error) is RuntimeError and not is_programs_flag:
        error.args = tuple(
            each.replace(_WITH_FLAG, _WITHOUT_FLAG) if type(each) is str else each
            for each in error.args
        )
