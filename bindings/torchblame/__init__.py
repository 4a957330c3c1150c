"""Names the line that broke your training: NaNs, backward failures, exceptions, GPU assertions.

PYTEST_DONT_REWRITE: pytest would otherwise warn whenever this was imported before its plugins.
"""

# The command line, its child processes and the pytest plugin pass through this file, and must not
# import torch before the program does. So the names below are loaded on first use.

import sys

__version__ = "0.1.0"

_HOMES = {
    "AnomalyError": "_reports.errors",
    "AnomalyWarning": "_reports.errors",
    "CheckError": "_reports.errors",
    "Report": "_reports.report",
    "check": "_api.checks",
    "check_finite": "_api.checks",
    "detect_anomaly": "_api.scopes",
    "flush": "_api.checks",
    "ignore": "_api.scopes",
    "predicate": "_api.predicate",
    "replay": "_api.replay",
    "report_of": "_reports.attach",
    "set_detect_anomaly": "_api.scopes",
    "step": "_api.step",
    "trace_of": "_api.trace",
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
    from torchblame._api.checks import check, check_finite, flush
    from torchblame._api.predicate import predicate
    from torchblame._api.replay import replay
    from torchblame._api.scopes import detect_anomaly, ignore, set_detect_anomaly
    from torchblame._api.step import step
    from torchblame._api.trace import trace_of
    from torchblame._reports.attach import report_of
    from torchblame._reports.errors import AnomalyError, AnomalyWarning, CheckError
    from torchblame._reports.report import Report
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
        __import__(f"{__name__}._compile.ops")


def load_ipython_extension(shell: object) -> None:
    """Called by ``%load_ext torchblame``: watches every cell from now on."""
    from torchblame._ipython import load

    load(shell)


def unload_ipython_extension(shell: object) -> None:
    """Called by ``%unload_ext torchblame``."""
    from torchblame._ipython import unload

    unload(shell)
