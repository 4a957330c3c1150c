"""Where warnings and logged reports go. A run of the command line has an outlet of its own."""

import logging
import warnings
from typing import Any

from torchblame._reports.errors import AnomalyWarning
from torchblame._reports.report import note_text

_LOGGER = "torchblame"


def logger() -> logging.Logger:
    """Only the program registers the logger, as `dictConfig` switches off those that it finds."""
    if _LOGGER in logging.Logger.manager.loggerDict:
        return logging.getLogger(_LOGGER)
    unregistered = logging.Logger(_LOGGER)
    unregistered.parent = logging.root
    return unregistered


class Outlet:
    """``is_runs`` is false for what comes from a scope that the program has opened itself."""

    def note_raised(self, alarm: Exception, data: dict[str, Any], is_runs: bool) -> None:
        pass

    def announce(self, warning: AnomalyWarning, data: dict[str, Any]) -> None:
        """Takes an alarm that the program itself gets only at a later call."""

    def warn(self, warning: AnomalyWarning, data: dict[str, Any], is_runs: bool) -> None:
        blame = data["blame"]
        warnings.warn_explicit(warning, None, blame["file"] or "torchblame", blame["line"] or 0)

    def logs(self, level: int) -> bool:
        return logger().isEnabledFor(level)

    def log(self, level: int, data: dict[str, Any]) -> None:
        logger().log(level, "%s", note_text(data))

    def silences(self, code: str, file: str) -> bool:
        return False


_outlet = Outlet()


def outlet() -> Outlet:
    return _outlet


def set_outlet(replacement: Outlet) -> None:
    global _outlet
    _outlet = replacement
