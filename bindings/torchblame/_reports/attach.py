"""Where an exception's report is kept. Holds only strings and numbers: a frame pins tensors."""

import logging
from typing import Any

from torchblame._reports.outlet import outlet
from torchblame._reports.report import Report, note_text

_ATTRIBUTE = "_torchblame_report"
_MAX_KEY_ERRORS = 256
_TELLING = ("moment", "bad_setting", "wrapped_keys", "refusal", "empty_loader")

# A KeyError must not change at all, and cannot be weakly referenced. It is known again by its
# address and the place where it was raised. Each entry has the time at which it was made.
_key_errors: dict[tuple[int, ...], tuple[int, dict[str, Any]]] = {}


def _fingerprint(error: BaseException) -> tuple[int, ...]:
    innermost = error.__traceback__
    if innermost is None:
        return ()
    while innermost.tb_next is not None:
        innermost = innermost.tb_next
    return id(error), id(innermost), id(innermost.tb_frame.f_code), innermost.tb_lasti


def stored_report(error: BaseException, since: int = 0) -> dict[str, Any] | None:
    """The report that the error carries. A KeyError's counts only if made after ``since``."""
    if isinstance(error, KeyError):
        made, data = _key_errors.get(_fingerprint(error), (0, {}))
        return data if made > since else None
    found: dict[str, Any] | None = vars(error).get(_ATTRIBUTE)
    return found


def store_report(error: BaseException, data: dict[str, Any]) -> None:
    if isinstance(error, KeyError):
        from torchblame._extension import C

        key = _fingerprint(error)
        _key_errors.pop(key, None)
        _key_errors[key] = C.next_tick(), data
        for oldest in list(_key_errors)[:-_MAX_KEY_ERRORS]:
            _key_errors.pop(oldest, None)
    else:
        vars(error)[_ATTRIBUTE] = data  # Not setattr, which a frozen dataclass refuses.


def adds_to_traceback(data: dict[str, Any]) -> bool:
    """False for the report of an error such as a typo, which would only repeat its line."""
    evidence, blame = data["evidence"], data["blame"]
    error = evidence["error"] or {}
    findings = (
        *(evidence[name] for name in ("failed_op", "birth", "batch")),
        *(error.get(name) for name in _TELLING),
        *(data[name] for name in ("modules", "samples", "remote")),
        [place for place in data["related"] if place["relation"] != "own_code"],
        evidence["offenders"],
    )
    has_position = blame["step"] is not None or blame["rank"] is not None
    return data["kind"] != "exception" or has_position or any(findings)


def attach(error: BaseException, data: dict[str, Any]) -> None:
    """Gives someone else's exception its report, and the one note if that says anything."""
    store_report(error, data)
    if not adds_to_traceback(data):
        return
    if isinstance(error, KeyError):
        outlet().log(logging.WARNING, data)
    elif isinstance(notes := getattr(error, "__notes__", []), list):
        vars(error)["__notes__"] = [*notes, note_text(data)]


def report_of(exception: BaseException) -> Report | None:
    """The report of an alarm, or of an exception that torchblame has seen; else None."""
    if not isinstance(exception, BaseException):
        raise TypeError(f"report_of expects an exception, got {type(exception).__name__}")
    data = stored_report(exception)
    return None if data is None else Report.from_dict(data)
