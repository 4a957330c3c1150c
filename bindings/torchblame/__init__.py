"""Names the line that broke your training: NaNs, backward failures, exceptions, GPU assertions."""

# The command line, its child processes and the pytest plugin pass through this file, and must not
# import torch before the program does. So the names below are loaded on first use.

import sys

__version__ = "0.1.0"

_HOMES = {
    "AnomalyError": "_errors",
    "AnomalyWarning": "_errors",
    "CheckError": "_errors",
    "Report": "_report",
    "check": "_checks",
    "check_finite": "_checks",
    "detect_anomaly": "_scopes",
    "flush": "_checks",
    "ignore": "_scopes",
    "predicate": "_predicate",
    "replay": "_replay",
    "report_of": "_attach",
    "set_detect_anomaly": "_scopes",
    "step": "_step",
    "trace_of": "_trace",
}
_SUBMODULES = ("debug", "export", "huggingface", "lightning")

__all__ = [
    "AnomalyError",
    "AnomalyWarning",
    "CheckError",
    "Report",
    "check",
    "check_finite",
    "debug",
    "detect_anomaly",
    "export",
    "flush",
    "ignore",
    "predicate",
    "replay",
    "report_of",
    "set_detect_anomaly",
    "step",
    "trace_of",
]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from torchblame import debug, export
    from torchblame._attach import report_of
    from torchblame._checks import check, check_finite, flush
    from torchblame._errors import AnomalyError, AnomalyWarning, CheckError
    from torchblame._predicate import predicate
    from torchblame._replay import replay
    from torchblame._report import Report
    from torchblame._scopes import detect_anomaly, ignore, set_detect_anomaly
    from torchblame._step import step
    from torchblame._trace import trace_of
else:

    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name in _SUBMODULES:
            return import_module(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})

    if "torch" in sys.modules:
        # Refuse a torch that does not fit at once, and define the ops that saved programs use.
        __import__(f"{__name__}._ops")


def load_ipython_extension(shell: object) -> None:
    """Called by ``%load_ext torchblame``: watches every cell from now on."""
    from torchblame._ipython import load

    load(shell)


def unload_ipython_extension(shell: object) -> None:
    """Called by ``%unload_ext torchblame``."""
    from torchblame._ipython import unload

    unload(shell)
