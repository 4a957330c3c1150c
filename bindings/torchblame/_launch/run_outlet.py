"""Sees to it that each report of a run reaches stderr and the run's log."""

import logging
from collections.abc import Callable
from typing import Any

from torchblame._launch import filters
from torchblame._launch.raised import RaisedAlarms
from torchblame._launch.run_log import Event, RunLog
from torchblame._launch.screen import Screen, fault_of
from torchblame._launch.settings import Settings
from torchblame._reports.errors import AnomalyWarning
from torchblame._reports.outlet import Outlet
from torchblame._util.imports import when_imported

_IS_LOGGED = "_torchblame_is_logged"  # This travels with an alarm that is pickled.


class RunOutlet(Outlet):
    def __init__(self, settings: Settings, fail: Callable[[str, dict[str, Any]], object]) -> None:
        self._settings = settings
        self.screen, self.run_log = Screen(settings.scratch), RunLog(settings.report)
        self.raised = RaisedAlarms(self._follow, self.screen.settle, fail)
        self.is_showing_failure = False
        self._logged: set[str] = set()
        when_imported("logging.config", filters.spare_our_logger)

    def record(self, event: Event, data: dict[str, Any], alarm: object = None) -> None:
        """Logs a report once for each line."""
        marks = {} if alarm is None else vars(alarm)
        is_news = not marks.get(_IS_LOGGED) and fault_of(data) not in self._logged
        marks[_IS_LOGGED] = True
        self._logged.add(fault_of(data))
        if is_news:
            self.run_log.append(event, data)

    def _follow(self, alarm: BaseException, data: dict[str, Any]) -> None:
        self.raised.follow(alarm, data)
        prefix = None  # An alarm that the program has asked for is its own to catch.
        if vars(alarm).get(_IS_LOGGED):
            prefix = f"torchblame.{type(alarm).__name__}: "
            self._logged.add(fault_of(data))
        self.screen.expect(data, prefix, is_shared=True)
        self.screen.settle_soon(data)

    def note_raised(self, alarm: Exception, data: dict[str, Any], is_runs: bool) -> None:
        from torchblame._extension import C

        if is_runs:
            C.expect_last_words()
            self.record("alarm", data, alarm)
        self._follow(alarm, data)

    def announce(self, warning: AnomalyWarning, data: dict[str, Any]) -> None:
        if self._settings.options.on_anomaly != "warn":
            self.record("alarm", data)
            self.screen.show(data, "torchblame: ", is_shared=True)
        elif not filters.may_warning_be_raised():
            self.warn(warning, data, is_runs=True)

    def warn(self, warning: AnomalyWarning, data: dict[str, Any], is_runs: bool) -> None:
        self.record("warning", data, warning)
        if is_runs and not filters.is_warning_ignored():
            if self.screen.has_shown(data) and not filters.may_warning_be_raised():
                return
            self.screen.expect(data, "torchblame.AnomalyWarning: ")
        try:
            super().warn(warning, data, is_runs)
        except AnomalyWarning:
            self.raised.follow(warning, data)
            self.screen.settle_soon(data)
            raise
        self.screen.settle(data)

    def warn_at_once(self, data: dict[str, Any]) -> None:
        """This is for a job that may soon be killed, and whose files may go with it."""
        self.record("warning", data)
        self.screen.show(data, "torchblame: ", is_shared=True)

    def logs(self, level: int) -> bool:
        return level >= logging.WARNING or super().logs(level)

    def log(self, level: int, data: dict[str, Any]) -> None:
        if level < logging.WARNING:
            super().log(level, data)
            return
        if data["kind"] != "exception":  # The program may yet catch its own KeyError.
            is_forgiven = (data["evidence"]["harm"] or {}).get("is_forgiven")
            self.record("forgiven" if is_forgiven else "alarm", data)
        elif self.is_showing_failure:
            return
        self.screen.expect(data, None)
        is_directed = False
        try:
            is_directed = filters.log(data)
        finally:
            self.screen.settle(data)
            if not is_directed:
                self.screen.show(data, "torchblame: ", is_shared=False)

    def silences(self, code: str, file: str) -> bool:
        return self._settings.project.silences(code, file)
