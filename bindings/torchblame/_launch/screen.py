"""Prints reports on stderr, each of them once."""

import _thread
import contextlib
import hashlib
import os
import re
import stat
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from torchblame._launch.locks import locked
from torchblame._launch.overhearing import identity_of, overhear, visible_stderr
from torchblame._reports.report import render

_SECONDS_FOR_THE_PROGRAM = 2
_LETTERS = 40  # A report is known by this many at each of its ends.


def wants_colour(stream: TextIO) -> bool:
    is_terminal = getattr(stream, "isatty", bool)()
    return is_terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def say(text: str) -> None:
    """A program may have closed stderr, or have set it to None."""
    with contextlib.suppress(AttributeError, OSError, RuntimeError, ValueError):
        stream = visible_stderr()
        stream.write(text + "\n")
        stream.flush()


def say_in_one_line(text: str) -> None:
    escaped = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    say(f"torchblame: {escaped}")


def fault_of(data: dict[str, Any]) -> str:
    """It is the same for two reports that say the same of one line."""
    blame, harm = data["blame"], data["evidence"]["harm"] or {}
    place: object = (blame["file"], blame["line"]) if blame["line"] else data["message"]
    if (hang := data["evidence"].get("hang")) and hang["standstill"] != "loader":
        # Each rank judges at another moment, and may find an absent one on another line.
        place = hang["standstill"], hang["group"], hang["number"], hang["is_notice"]
    return ascii((data["kind"], data["code"], place, harm.get("is_forgiven")))


def _size_of_stderr() -> int:
    status = os.fstat(visible_stderr().fileno())
    return status.st_size if stat.S_ISREG(status.st_mode) else 0


def _letters_of(text: str) -> str:
    """Rich, for one, colours what it prints and breaks its lines anew."""
    return re.sub(r"\x1b\[[0-9;]*m|[\W_]", "", text)


@dataclass
class _Expected:
    data: dict[str, Any]
    prefix: str | None  # Without one, the report is not ours to print.
    first_letters: str
    last_letters: str
    is_shared: bool
    has_begun: bool = False
    waiting: _thread.LockType | None = None


class Screen:
    """A report that ``is_shared`` is shown by only one of the processes that share a stderr."""

    def __init__(self, scratch: str) -> None:
        self._scratch = scratch
        self._shown: set[str] = set()
        self._expected: dict[str, _Expected] = {}
        self._stop_hearing: Callable[[], None] | None = None
        self._heard = ""
        self._lock = threading.RLock()
        os.register_at_fork(after_in_child=self._leave_to_parent)

    def _leave_to_parent(self) -> None:
        self._lock = threading.RLock()
        for fault in list(self._expected):
            self._take(fault)

    def has_shown(self, data: dict[str, Any]) -> bool:
        return fault_of(data) in self._shown

    @contextlib.contextmanager
    def _turn(self, data: dict[str, Any], is_shared: bool) -> Iterator[bool]:
        """Says if the report is news. It counts as shown only afterwards, as we may be killed."""
        fault, place = fault_of(data), identity_of(visible_stderr())
        with contextlib.ExitStack() as stack:
            is_news, mark = fault not in self._shown, None
            self._shown.add(fault)
            if is_news and is_shared and place and not data["remote"]:
                error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
                is_rank = error_file.name == "error.json"  # It is in ATTEMPT/RANK/, under torchrun.
                folder = error_file.parent.parent if is_rank else Path(self._scratch)
                key = fault if is_rank else f"{fault}{place}"
                name = hashlib.sha256(key.encode()).hexdigest()
                with contextlib.suppress(OSError):
                    folder.mkdir(mode=0o700, exist_ok=True)
                    mark = stack.enter_context(locked(folder / f"shown-{name}"))
                    # A retry may have emptied the file to which stderr leads.
                    size_then = os.pread(mark, 32, 0)
                    is_news = not size_then or (not is_rank and _size_of_stderr() < int(size_then))
            yield is_news
            if is_news and mark is not None:
                with contextlib.suppress(OSError):
                    os.pwrite(mark, b"%20d" % _size_of_stderr(), 0)

    def show(
        self,
        data: dict[str, Any],
        prefix: str,
        is_shared: bool,
        if_news: Callable[[], object] = bool,
    ) -> bool:
        """The result is false if the same has been shown before. Others wait for ``if_news``."""
        with self._lock:
            self._take(fault_of(data))
            text = prefix + render(data, wants_colour(visible_stderr()))
            with self._turn(data, is_shared) as is_news:
                if is_news:
                    say(text)
                    if_news()
                return is_news

    def show_again(self, data: dict[str, Any], prefix: str) -> bool:
        """Shows an exception that ends the process. Only another rank can have done that before."""
        self._shown.discard(fault_of(data))
        return self.show(data, prefix, is_shared=data["blame"]["rank"] is not None)

    def expect(self, data: dict[str, Any], prefix: str | None, is_shared: bool = False) -> None:
        """Listens for the program to print this report, until `settle` is called."""
        letters = _letters_of(render(data))
        with self._lock:
            if not self.has_shown(data):
                expected = _Expected(
                    data, prefix, letters[:_LETTERS], letters[-_LETTERS:], is_shared
                )
                known = self._expected.setdefault(fault_of(data), expected)
                known.prefix = known.prefix or prefix
                self._stop_hearing = self._stop_hearing or overhear(self._hear)

    def settle(self, data: dict[str, Any]) -> None:
        """Shows an expected report if the program has not."""
        with self._lock:
            if (expected := self._take(fault_of(data))) and expected.prefix is not None:
                self.show(expected.data, expected.prefix, expected.is_shared)

    def settle_soon(self, data: dict[str, Any]) -> None:
        """The program may keep an alarm for hours, or be killed meanwhile."""
        expected = self._expected.get(fault_of(data))
        if expected is None or expected.waiting:
            return
        waiting = expected.waiting = _thread.allocate_lock()
        waiting.acquire()

        def settle_late() -> None:
            if not waiting.acquire(timeout=_SECONDS_FOR_THE_PROGRAM):
                self.settle(data)

        try:  # This thread is in none of the lists that the program sees.
            _thread.start_new_thread(settle_late, ())
        except RuntimeError:
            self.settle(data)

    def settle_all(self) -> None:
        for expected in list(self._expected.values()):
            self.settle(expected.data)

    def _take(self, fault: str) -> _Expected | None:
        expected = self._expected.pop(fault, None)
        if expected and expected.waiting and expected.waiting.locked():
            expected.waiting.release()
        if not self._expected and self._stop_hearing:
            stop, self._stop_hearing = self._stop_hearing, None
            stop()
        return expected

    def _hear(self, text: str) -> None:
        # A report may come in pieces, as the lines of a note do.
        self._heard = heard = self._heard[-_LETTERS:] + _letters_of(text)
        for fault, expected in list(self._expected.items()):
            expected.has_begun |= expected.first_letters in heard
            if expected.has_begun and expected.last_letters in heard:
                with self._lock, self._turn(expected.data, expected.is_shared):
                    self._take(fault)
