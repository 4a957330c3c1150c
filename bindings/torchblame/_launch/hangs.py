"""Makes the report of a hang from the records on this machine, and from what others have sent."""

import contextlib
import functools
import time
from collections.abc import Iterable
from typing import Any

from torchblame._hangs.account import Account
from torchblame._hangs.job import Job
from torchblame._hangs.verdict import judge
from torchblame._launch.deaths import has_crashed, report_of_death
from torchblame._launch.elastic import leave_error_file
from torchblame._launch.failure import Failure
from torchblame._launch.records import Record, records_of_job
from torchblame._launch.run_log import RunLog
from torchblame._launch.screen import Screen
from torchblame._launch.sources import has_source, worded


def text_of_account(record: Record, is_dead: bool = False) -> bytes:
    from torchblame import _deaths

    return _deaths.account_of(record.content, record.seen_at if is_dead else time.monotonic())


def _account_of(record: Record, end: str) -> Account | None:
    is_dead = record.is_dead()
    account = Account.read(text_of_account(record, is_dead))
    if account is None or account.leaving != "not_yet":
        return account
    if record.has_timed_out:
        account.leaving = "gave_up"  # NCCL's watchdog aborts each rank that waits.
    elif has_crashed(record) or (is_dead and not record.signal and end != "kill"):
        account.leaving = "failed"
    return account


def job_of(own: Record, here: Iterable[Record], sent: Iterable[bytes], end: str) -> Job | None:
    local = {each.rank: account for each in here if (account := _account_of(each, end))}
    if own.rank not in local:
        return None
    others = (each for text in sent if (each := Account.read(text, local[own.rank].names)))
    accounts = {each.rank: each for each in others} | local
    return Job(accounts.values(), functools.cache(functools.partial(has_source, own.about)))


def keep_for_last_words(own: Record, sent: list[bytes]) -> None:
    """A process that dies cannot ask the store."""
    with contextlib.suppress(OSError):
        own.file_of_peers.touch(mode=0o600)
        own.file_of_peers.write_bytes(b"\n".join(sent))


def kept_accounts(own: Record) -> list[bytes]:
    """Those that were read before the process last worked are of an earlier stall."""
    with contextlib.suppress(OSError):
        last_work = own.about.started + own.active_at - own.about.started_on_clock
        if own.file_of_peers.stat().st_mtime > last_work:
            return own.file_of_peers.read_bytes().split(b"\n")
    return []


def _end_of_wait(record: Record, death: dict[str, Any], may_be_killed: bool) -> str | None:
    if death["line"] not in ("none", "stall") and not death["op"].startswith("c10d::"):
        return None
    if death["signal"] == "SIGTERM":
        return "sigterm"
    if death["sender"] == "unknown":
        return "kill" if may_be_killed and not death["is_out_of_memory"] else None
    return "timeout" if record.has_timed_out else "abort"


def report_of_end(
    record: Record, seen_signal: int = 0, is_all_over: bool = False
) -> dict[str, Any]:
    """The report of a death, or that of the hang which the death has only ended."""
    data = report_of_death(record, seen_signal)
    end = _end_of_wait(record, data["evidence"]["death"], is_all_over)
    if end is None or not record.has_account or record.is_worker or record.has_left:
        return data
    here = records_of_job(record).values() if record.job else [record]
    job = job_of(record, here, kept_accounts(record), end)
    diagnosis = job and judge(job, job.accounts[record.rank], end)
    return worded(diagnosis, record.about) if diagnosis else data


def deliver_hang(data: dict[str, Any], screen: Screen, failure: Failure, log: RunLog) -> bool:
    """All ranks come to the same report, and only the first to show it stores it."""

    def store() -> None:
        log.append("hang", data)
        failure.offer(data, is_final=False)
        leave_error_file(data)

    return screen.show(data, "\ntorchblame: ", is_shared=True, if_news=store)
