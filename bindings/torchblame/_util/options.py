"""The options of a scope. This one record travels from the API and the command line to child
processes, workers and the extension, which reads its fields by name."""

import argparse
import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar

_Parameters = ParamSpec("_Parameters")
_Record = TypeVar("_Record")
_Self = TypeVar("_Self")

_SCANS = ("auto", "every_op", "at_backward")
_ON_FINDING = ("log", "raise", "off")
# These mirror `FindingCode` in exceptions/report/finding.h.
FINDING_CODES = (
    *("dead-loss-term", "revived-loss", "cut-weight", "cut-by-checkpoint"),
    *("unregistered-parameter", "stale-optimizer", "cleared-early", "never-cleared", "flat-op"),
    *("lost-to-rounding", "zero-rate", "broadcast", "squashed-twice", "ddp-bypassed"),
    *("escaped-nan", "diverging", "ranks-drift", "wrong-mode", "repeated-data"),
)
_MAX_SKIPS = 2**30  # It fits an int of C++, and no run is longer.


def _flag(name: str, **arguments: object) -> dict[str, Any]:
    """A field's flag on the command line, with its arguments for `argparse`."""
    return {"flag": name, "arguments": arguments}


def _count_or_auto(text: str) -> int | str:
    if text != "auto" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected 0 or more, or auto, got {text!r}")
    return text if text == "auto" else int(text)


def known_codes(codes: Iterable[object]) -> tuple[str, ...]:
    chosen = tuple(codes)
    for code in chosen:
        if code not in FINDING_CODES:
            raise ValueError(
                f"{code!r} is not the code of a finding; the codes are {', '.join(FINDING_CODES)}"
            )
    return tuple(map(str, chosen))


def _listed_codes(text: str) -> tuple[str, ...]:
    try:
        return known_codes(code.strip() for code in text.split(","))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


@dataclasses.dataclass(frozen=True)
class Options:
    """Programs pass these by position too, so a new one goes last."""

    check_nan: bool = dataclasses.field(
        default=True,
        metadata=_flag(
            "--check-nan",
            action=argparse.BooleanOptionalAction,
            help="watch each op, which is the default, or keep forward traces only",
        ),
    )
    on_anomaly: Literal["raise", "warn"] | Callable[[Any], object] = dataclasses.field(
        default="raise",
        metadata=_flag(
            "--on-anomaly",
            choices=("raise", "warn"),
            help="stop, or warn and go on, as a program needs that restores or drops bad weights",
        ),
    )
    max_skips: int | Literal["auto"] = dataclasses.field(
        default=0,
        metadata=_flag(
            "--max-skips",
            type=_count_or_auto,
            metavar="N",
            help="let the loop drop N bad steps in a row; by default (auto), stop only a program "
            "that does not deal with a bad loss or gradient",
        ),
    )
    scan: Literal["auto", "every_op", "at_backward"] = dataclasses.field(
        default="auto",
        metadata=_flag(
            "--scan",
            choices=_SCANS,
            help="read the result of every op, or only losses, gradients and weights and the rest "
            "in a bad step; by default (auto), the first on the CPU and the second on a GPU",
        ),
    )
    on_finding: Literal["log", "raise", "off"] | Callable[[Any], object] = dataclasses.field(
        default="log",
        metadata=_flag(
            "--on-finding",
            choices=_ON_FINDING,
            help="what to do about a fault that raises nothing, such as a weight that does not "
            "learn; by default, log it once",
        ),
    )
    ignore: Sequence[str] = dataclasses.field(
        default=(),
        metadata=_flag(
            "--ignore",
            action="extend",
            type=_listed_codes,
            metavar="CODE",
            help="silence the findings of this code, or of several with commas between them",
        ),
    )

    def __post_init__(self) -> None:
        if callable(self.check_nan):
            raise TypeError("detect_anomaly must be called: write @detect_anomaly()")
        if not isinstance(self.check_nan, bool):
            raise TypeError(f"check_nan must be a bool, got {type(self.check_nan).__name__}")
        if not callable(self.on_anomaly) and self.on_anomaly not in ("raise", "warn"):
            raise ValueError(
                f'on_anomaly must be "raise", "warn" or a callable, got {self.on_anomaly!r}'
            )
        if not callable(self.on_finding) and self.on_finding not in _ON_FINDING:
            raise ValueError(
                f'on_finding must be "log", "raise", "off" or a callable, got {self.on_finding!r}'
            )
        if not isinstance(self.ignore, Iterable):
            raise TypeError(f"ignore must be a list of codes, got {type(self.ignore).__name__}")
        codes = [self.ignore] if isinstance(self.ignore, str) else self.ignore
        vars(self)["ignore"] = known_codes(codes)
        if self.scan not in _SCANS:
            raise ValueError(f'scan must be "auto", "every_op" or "at_backward", got {self.scan!r}')
        if isinstance(self.max_skips, str) and self.max_skips == "auto":
            return
        if isinstance(self.max_skips, str) or not hasattr(self.max_skips, "__index__"):
            raise TypeError(f'max_skips must be an int or "auto", got {self.max_skips!r}')
        if self.max_skips < 0:
            raise ValueError(f"max_skips must not be negative, got {self.max_skips}")
        vars(self)["max_skips"] = min(operator.index(self.max_skips), _MAX_SKIPS)

    @staticmethod
    def add_flags(parser: argparse.ArgumentParser) -> None:
        for field in dataclasses.fields(Options):
            parser.add_argument(field.metadata["flag"], **field.metadata["arguments"])

    @staticmethod
    def taken_from(source: object) -> "Options":
        """The options among the attributes of a larger record."""
        return Options(
            **{each.name: getattr(source, each.name) for each in dataclasses.fields(Options)}
        )


def built_from(
    record: Callable[_Parameters, _Record],
) -> Callable[[Callable[[_Self, _Record], None]], Callable[Concatenate[_Self, _Parameters], None]]:
    """Lets a constructor that takes a record take its fields, so that no signature repeats them."""

    def decorate(
        construct: Callable[[_Self, _Record], None],
    ) -> Callable[Concatenate[_Self, _Parameters], None]:
        @functools.wraps(construct)
        def __init__(self: _Self, /, *args: _Parameters.args, **kwargs: _Parameters.kwargs) -> None:
            construct(self, record(*args, **kwargs))

        vars(__init__)["__signature__"] = inspect.signature(vars(record)["__init__"])
        return __init__

    return decorate
