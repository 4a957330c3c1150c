"""Tells whether a process has failed only because another one of its job has died."""

import os
import re
import signal
import traceback
from typing import Any

from torchblame._launch import STARTED
from torchblame._launch.deaths import has_crashed, most_telling
from torchblame._launch.hangs import report_of_end
from torchblame._launch.raised import chain_of
from torchblame._launch.records import (
    Record,
    job_of_process,
    records_of,
    records_of_process,
    remove_left_records,
)
from torchblame._launch.report_file import is_specific

_SECONDS_TO_NOTICE = 60  # A process may train on this long before it waits for the dead one.
# These raise when the process at their other end has gone, and need not say which that was.
_WAITING_MODULES = re.compile(r"/(multiprocessing|concurrent/futures|loky)/|/subprocess\.py$")
_LOST_CONTACT = (EOFError, ConnectionError, FileNotFoundError)
_NUMBERS_OF_PROCESSES = ("error_pid", "pid")
_PROCESS_IDS = re.compile(r"pid(?:\(s\))?[:=]? ?(\d[\d, ]*)")
_KILLED = re.compile(r"SIGKILL|signal: Killed|(?<![\w.])-9\b")
_OF_DEATH = re.compile(
    r"exit ?(code|status)|exited|\b(died|crashed|signal|SIG[A-Z]{3,})\b"
    r"|(child|worker|subprocess).* failed"
)


def _text_of(error: Exception) -> str:
    """`str(error)` could run any code. Errors about processes keep their numbers in attributes."""
    numbers = {name: vars(error).get(name) for name in _NUMBERS_OF_PROCESSES}
    parts = [each[:100_000] for each in error.args if type(each) is str]
    return " ".join([*parts, *(f"{name} {n}" for name, n in numbers.items() if type(n) is int)])


def _kinds_of(errors: list[Exception]) -> set[str]:
    return {kind.__name__ for error in errors for kind in type(error).__mro__}


def _has_lost_contact(error: Exception) -> bool:
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    return isinstance(error, _LOST_CONTACT) and any(map(_WAITING_MODULES.search, files[-2:]))


def _is_status_of(number: int, status: object) -> bool:
    """Python gives the negative of a signal, a shell adds 128, and an exit wraps around."""
    return type(status) is int and status in (-number, 128 + number, 256 - number)


def _fits(record: Record, status: object) -> bool:
    return _is_status_of(record.signal or signal.SIGKILL, status)


def _report_of(causes: list[Record], was_killed: bool) -> dict[str, Any] | None:
    record = most_telling(causes)
    return None if record is None else report_of_end(record, signal.SIGKILL if was_killed else 0)


class Relatives:
    """The other processes of this one's run, and the other ranks of its job on this machine."""

    def __init__(self, run: str) -> None:
        self._run = run

    def _dead(self) -> list[Record]:
        """Those that SIGTERM has ended are left out, as that mostly follows another's failure."""
        job = job_of_process()
        return [
            each
            for each in records_of("" if job else self._run)
            if each.about.run == self._run or (each.about.job == job and each.wall_time > STARTED)
            if each.signal != signal.SIGTERM and each.is_in_sight and each.is_dead()
        ]

    def _since_last_work(self, dead: list[Record], slack: float = 0) -> list[Record]:
        """A process that has worked on after a death has got over it."""
        own = records_of_process(self._run, os.getpid()) if dead else []
        last_active = max((each.active_at for each in own), default=0)
        return [each for each in dead if each.ended_at >= last_active - slack]

    def _latest(self, dead: list[Record]) -> list[Record]:
        """Of several that the process may have waited for, it has got over all but the last."""
        recent = self._since_last_work(dead, _SECONDS_TO_NOTICE)
        return sorted(recent, key=lambda each: each.ended_at)[-1:]

    def has_any_died(self) -> bool:
        return bool(self._dead())

    def death_behind(self, error: Exception, own: dict[str, Any] | None) -> dict[str, Any] | None:
        """The report of the death that an error follows from. ``own`` is the error's own."""
        dead, errors = self._dead(), list(chain_of(error))
        text, kinds = "\n".join(map(_text_of, errors)), _kinds_of(errors)
        # torchrun also lists the ranks that it has ended itself.
        text = text.rpartition("Root Cause")[2]
        numbers = set(re.findall(r"\d+", " ".join(_PROCESS_IDS.findall(text))))
        statuses = [vars(each).get("returncode") for each in errors]
        was_killed = bool(numbers and _KILLED.search(text)) or any(
            _is_status_of(signal.SIGKILL, each) for each in statuses
        )
        crashed = [each for each in dead if has_crashed(each)]
        if own and own["remote"]:
            causes = [each for each in dead if each.is_rank]
        elif numbers:
            named = (each for each in dead if str(each.process) in numbers)
            causes = [each for each in named if has_crashed(each) or was_killed or each.is_worker]
        elif "CalledProcessError" in kinds:
            causes = self._latest(
                [each for each in dead if any(_fits(each, status) for status in statuses)]
            )
        elif "BrokenProcessPool" in kinds:
            causes = self._latest(dead)
        elif any(map(_has_lost_contact, errors)):
            causes = self._latest([each for each in dead if each.signal or each.signal_of_zombie()])
        elif _OF_DEATH.search(text) and not (own and is_specific(own)):
            causes = self._latest(self._since_last_work(crashed))
        else:
            causes = []
        return _report_of(causes, was_killed)

    def death_behind_exit(self, status: object) -> dict[str, Any] | None:
        """The same for a non-zero exit without an exception."""
        dead = self._dead()
        crashed = self._since_last_work([each for each in dead if has_crashed(each)])
        causes = self._latest([each for each in dead if _fits(each, status)] or crashed)
        return _report_of(causes, _is_status_of(signal.SIGKILL, status))

    def has_living_rank(self) -> bool:
        ranks = (each for each in records_of(self._run) if each.job and each.process != os.getpid())
        return any(not each.signal and not each.is_dead() for each in ranks)

    def remove_dead(self) -> None:
        """The run is over, so a worker that still lives has nobody left to read its record."""
        for record in records_of(self._run):
            if record.is_in_sight and (record.is_worker or record.is_dead()):
                record.remove()
        remove_left_records()
