"""Follows a rank through its job, and speaks when that stalls or ends badly."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torchblame import _deaths
from torchblame._extension import C
from torchblame._hangs.account import Account
from torchblame._hangs.verdict import Diagnosis, judge, judge_loader
from torchblame._launch import hangs
from torchblame._launch.raised import chain_of
from torchblame._launch.records import Record, records_of_job, remove_left_records
from torchblame._launch.sources import worded
from torchblame._launch.stores import Address
from torchblame._runtime.own_errors import without_failing

Report = dict[str, Any]

_PROVEN = ("mismatch", "deadlock", "departure")
_NEVER = 1e9
_SECONDS_FOR_LOOK = 10
_SECONDS_TO_OBEY = 60  # A rank that ends this soon after a signal has ended because of that.
_SECONDS_BETWEEN_LOOKS, _SECONDS_WHEN_BUSY, _RANKS_PER_SECOND = 4, 60, 16


def _end_told_by(error: BaseException | None) -> str | None:
    texts = (part for each in chain_of(error) for part in each.args if type(part) is str)
    ends = {_deaths.wait_end_in(each[:10_000]) for each in texts}
    return next((each for each in ("timeout", "lost_peer") if each in ends), None)


def _own_record() -> Record | None:
    return Record.read(Path(os.fsdecode(C.own_record_path())))


class Stalls:
    def __init__(
        self, report: str | None, fail: Callable[[Report], object], warn: Callable[[Report], object]
    ) -> None:
        self._report, self._fail, self._warn = report, fail, warn
        self._jobs = 0
        self._forget_job()
        os.register_at_fork(after_in_child=self._forget_job)

    def _forget_job(self) -> None:
        self._turn = threading.RLock()
        self._is_rank = self._is_local = False
        self._noticed: set[object] = set()
        self._obeyed_at = 0.0  # The interrupt of this time has been dealt with.
        self._last_words: Report | None = None  # The job has ended with this report.

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """The program never waits long for a look that is under way."""
        has_turn = self._turn.acquire(timeout=_SECONDS_FOR_LOOK)
        try:
            yield
        finally:
            if has_turn:
                self._turn.release()

    def join(self, store: object, rank: int, ranks: int) -> None:
        self.leave(None, has_failed=False)
        self._forget_job()
        self._jobs += 1
        address = Address.of(store, self._jobs, self._report)
        C.record_rank(rank)
        if C.begin_job(address.key, ranks):
            self._is_rank = True
            C.watch_job(*address[1:], lambda: without_failing(self._look) or (_NEVER, False))

    def _judge(self, end: str) -> tuple[Record, Account, Diagnosis | None] | None:
        if (own := _own_record()) is None or not own.has_account:
            return None
        here = records_of_job(own) if self._is_rank else {own.rank: own}
        self._is_local = len(here) >= own.ranks
        sent: list[bytes] | None = []
        if not self._is_local:
            sent = C.read_accounts([e for e in range(own.ranks) if e not in here], end != "not_yet")
            if sent:
                hangs.keep_for_last_words(own, sent)
            elif end != "not_yet":  # The rank that has the store may have gone.
                sent = hangs.kept_accounts(own) or sent
        if (job := hangs.job_of(own, here.values(), sent or (), end)) is None:
            return None
        account = job.accounts[own.rank]
        if end in ("timeout", "lost_peer") and self._is_rank:
            account.leaving = "gave_up"
        return own, account, None if sent is None else judge(job, account, end)

    def _explain(self, end: str) -> Report | None:
        own, _, diagnosis = self._judge(end) or (None, None, None)
        return worded(diagnosis, own.about) if own and diagnosis else None

    def _new_interrupt(self) -> str | None:
        number, moment = C.latest_interrupt()
        is_new = moment > self._obeyed_at and time.monotonic() - moment < _SECONDS_TO_OBEY
        self._obeyed_at = moment
        return ("sigterm" if number == signal.SIGTERM else "interrupt") if is_new else None

    def _look(self) -> tuple[float, bool]:
        """Gives the seconds to the next look, and says if all ranks are on this machine."""
        with self._turn:
            end = self._new_interrupt() or "not_yet"
            if not self._is_rank or (judged := self._judge(end)) is None:
                return _SECONDS_BETWEEN_LOOKS, self._is_local
            own, account, diagnosis = judged
            pause = _pause_after(account, is_waiting=diagnosis is not None)
            half = _timeout_of(account) / 2
            if diagnosis and (
                end != "not_yet" or diagnosis["evidence"]["hang"]["standstill"] in _PROVEN
            ):
                self._last_words = worded(diagnosis, own.about)
                self._fail(self._last_words)
                return _NEVER, self._is_local
            if account.quiet < half:
                pause = min(pause, half - account.quiet)
            elif diagnosis and account.is_in_last_call:
                self._give_notice(own, diagnosis, account.last_line)
            return pause, self._is_local

    def _give_notice(self, own: Record, diagnosis: Diagnosis, place: object) -> None:
        """It is one line that blames nothing, and comes once for each line that waits."""
        if place not in self._noticed:
            self._noticed.add(place)
            diagnosis["evidence"]["hang"]["is_notice"] = True
            message = worded(diagnosis, own.about)["message"]
            self._warn(
                worded(diagnosis | {"blame": {}, "related": []}, own.about) | {"message": message}
            )

    def explain_loader(self, end: str, seconds: float, waiting: Callable[[], Any]) -> Report | None:
        """``waiting`` gives the place at which the program waits for its loader."""
        own = _own_record()
        job = own and own.has_account and hangs.job_of(own, [own], (), end)
        if (
            not own
            or not job
            or not (diagnosis := judge_loader(job, job.accounts[own.rank], end, seconds))
        ):
            return None
        if end == "not_yet":
            self._give_notice(own, diagnosis, diagnosis["blame"].get("line"))
            return None
        if place := waiting():
            parties = diagnosis["evidence"]["hang"]["parties"]
            diagnosis["related"].append(
                place | {"relation": "whereabouts", "offender": len(parties)}
            )
            parties.append({"doing": "awaiting_worker"})
        return worded(diagnosis, own.about)

    def hang_behind(self, error: BaseException) -> Report | None:
        """The report of the hang that an error has ended, which also ends the rank's job."""
        if _end_told_by(error) is None:
            return None
        self._leave(error, has_failed=True)
        return self._last_words

    def leave(self, error: BaseException | None, has_failed: bool) -> bool:
        """The rank ends or destroys its groups. The result is true if its job has had a report."""
        if self._leave(error, has_failed) and self._last_words:
            self._fail(self._last_words)
        return self._last_words is not None

    def _leave(self, error: BaseException | None, has_failed: bool) -> bool:
        with self._alone():
            if not self._is_rank:
                return False
            told, interrupt = _end_told_by(error), self._new_interrupt()
            if end := interrupt or told:
                C.record_size_origins()
                self._last_words = without_failing(self._explain, end) or self._last_words
            self._is_rank = False
            if self._obeyed_at and time.monotonic() - self._obeyed_at < _SECONDS_TO_OBEY:
                how = "interrupted"
            else:
                has_failed |= isinstance(error, Exception)
                how = "gave_up" if told else "failed" if has_failed else "well"
            own = _own_record()
            C.leave_job(how, self._is_local or bool(own and len(records_of_job(own)) >= own.ranks))
            if own:
                own.leave_to_peers()
                own.file_of_peers.unlink(missing_ok=True)
                remove_left_records()
            return True

    def destroy_groups(self) -> None:
        self.leave(sys.exception(), has_failed=False)


def _pause_after(account: Account, is_waiting: bool) -> float:
    """A look takes the GIL from a rank that may be busy in Python, and is longer for many ranks."""
    is_held = (
        is_waiting
        or account.is_in_last_call
        or bool(account.last_call and account.last_call.is_on_device)
    )
    longest = (
        max(_SECONDS_BETWEEN_LOOKS, account.ranks / _RANKS_PER_SECOND)
        if is_held
        else _SECONDS_WHEN_BUSY
    )
    return min(0.4 * account.quiet, longest)


def _timeout_of(account: Account) -> float:
    group = account.last_channel and account.groups[account.last_channel.group]
    return (group and group.timeout) or next(
        (each.timeout for each in account.groups.values()), _NEVER
    )
