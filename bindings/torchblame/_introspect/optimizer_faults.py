"""Reads from the finished frames of an optimizer what it could not work with."""

from collections.abc import Iterator, Mapping, Sequence
from types import FrameType

from torch import Tensor
from torch.optim import Optimizer

from torchblame._introspect.batch import summarise
from torchblame._introspect.callee import TORCH
from torchblame._introspect.layer_call import LayerCall

_NUMBERS = ("lr", "eps", "weight_decay", "momentum")
# Each of these has one value for each value of its parameter.
_ELEMENTWISE = {
    *("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer"),
    *("square_avg", "grad_avg", "acc_delta", "sum", "ax", "prev", "step_size"),
}


def _method_frame(finished: Sequence[FrameType], name: str) -> FrameType | None:
    """The call of an optimizer's method, if the error was raised by torch's own code under it."""
    found = None
    for frame in reversed(finished):
        if not frame.f_code.co_filename.startswith(TORCH):
            break
        if frame.f_code.co_name == name and isinstance(frame.f_locals.get("self"), Optimizer):
            found = frame
    return found


def _settings(finished: Sequence[FrameType]) -> Iterator[tuple[str, Mapping[str, object]]]:
    if step := _method_frame(finished, "step"):
        for number, group in enumerate(step.f_locals["self"].param_groups):
            yield f"param_groups[{number}]['{{}}']", group
    elif construction := _method_frame(finished, "__init__"):
        yield "{}", construction.f_locals


def bad_setting(finished: Sequence[FrameType]) -> dict[str, str] | None:
    for pattern, settings in _settings(finished):
        for key in _NUMBERS:
            value = settings.get(key, 0)
            is_negative = pattern == "{}" and isinstance(value, int | float) and not value >= 0
            if is_negative or isinstance(value, complex | str | list | tuple):
                kind = type(value).__name__
                return {"name": pattern.format(key), "type": kind, "value": summarise(value)}
    return None


def unfit_state(finished: Sequence[FrameType], message: str) -> LayerCall | None:
    """The first state that differs from its parameter in the way that ``message`` speaks of."""
    step = _method_frame(finished, "step")
    if step is None:
        return None
    optimizer = step.f_locals["self"]
    aspects = {"shape": ("size", "shape"), "device": ("device",), "dtype": ("type",)}
    for aspect, words in aspects.items():
        for parameter, entries in optimizer.state.items() if any(map(message.count, words)) else ():
            for key in sorted(_ELEMENTWISE.intersection(entries)):
                state = entries[key]
                if isinstance(state, Tensor) and getattr(state, aspect) != getattr(
                    parameter, aspect
                ):
                    return LayerCall("step", {"state": state, "parameter": parameter}, aspect)
    return None
