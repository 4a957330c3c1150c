"""Tells a setting of logs or warnings that names torchblame from one that hides it by accident."""

import logging
import re
import warnings
from types import ModuleType
from typing import Any

from torchblame._reports.errors import AnomalyWarning
from torchblame._reports.outlet import logger
from torchblame._reports.report import note_text


def spare_our_logger(config: ModuleType) -> None:
    """`dictConfig` and `fileConfig` switch off each logger that exists, unless they name it."""
    switch_off: Any = getattr(config, "_handle_existing_loggers", None)

    def switch_off_others(existing: list[str], *args: object) -> None:
        switch_off([name for name in existing if name != "torchblame"], *args)

    if switch_off is not None:
        vars(config)["_handle_existing_loggers"] = switch_off_others


def log(data: dict[str, Any]) -> bool:
    """Logs a warning, and returns whether a setting for our own logger has decided its fate."""
    own = logger()
    record = own.makeRecord(
        own.name, logging.WARNING, *_place_of(data), "%s", (note_text(data),), None
    )
    if own.level > logging.WARNING or not own.filter(record):
        return True
    # `dictConfig` may have switched off a logger that has settings before we were loaded.
    if own.disabled and not own.handlers and not own.filters and own.level == logging.NOTSET:
        return True
    if own.handlers or own.isEnabledFor(logging.WARNING):
        own.callHandlers(record)
    return bool(own.handlers) or not own.propagate


def _place_of(data: dict[str, Any]) -> tuple[str, int]:
    return data["blame"]["file"] or "torchblame", data["blame"]["line"] or 0


def _text_of(pattern: re.Pattern[str] | str | None) -> str:
    return pattern.pattern if isinstance(pattern, re.Pattern) else pattern or ""


def is_warning_ignored() -> bool:
    """True if the first filter that names us ignores our warnings."""
    actions = (
        action
        for action, message, category, module, _ in warnings.filters
        if category is AnomalyWarning or "torchblame" in _text_of(message) + _text_of(module)
        if issubclass(AnomalyWarning, category)
    )
    return next(actions, None) == "ignore"


def may_warning_be_raised() -> bool:
    return any(
        action == "error" and issubclass(AnomalyWarning, category)
        for action, _, category, *_ in warnings.filters
    )
