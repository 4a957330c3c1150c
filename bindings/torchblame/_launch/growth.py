"""Searches for the holders of memory while a process keeps growing, as a kill leaves no time."""

import json
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from torchblame._extension import C
from torchblame._launch import STARTED
from torchblame._runtime.out_of_memory import report_growth
from torchblame._util.headroom import Headroom, headroom, kills_in
from torchblame._util.uncompiled import uncompiled

_MIB = 1 << 20
_LEAST_RISE, _LEAST_GROWTH = 32 * _MIB, 128 * _MIB
_WARM_UP_STEPS, _WARM_UP_RISES, _LEAST_RISES = 4, 2, 3
_SHARE_OF_TIME, _FREE_SEARCHES = 0.005, 4
_NEAR_LIMIT = 0.1  # A process is near its limit when less than this share of it is left.


class _Known(NamedTuple):
    """The size of the process after its warm-up or at a search, and the holders that were found."""

    size: int
    holders: dict[str, int]


class Growth:
    """It is told each time that the process has passed the mark that it has last set."""

    def __init__(self, counter_of_kills: str, warn: Callable[[dict[str, Any]], object]) -> None:
        self._counter, self._warn = counter_of_kills, warn
        self._rises = self._risen_to = self._base = 0
        self._known = self._known_before = _Known(0, {})
        self._backward_calls = C.backward_calls()
        self._risen_at = time.monotonic()
        self._pace = 0.0  # The latest rises have been this many seconds apart.
        self._spent = self._latest_cost = 0.0
        self._most_size = 0  # The process would reach the limit of memory at this size.
        self._size_of_next_reading = self._next_reading = 0.0
        self._free_searches, self._has_paused = _FREE_SEARCHES, True
        self._calls_at_search, self._was_training = self._backward_calls, False
        self._is_explained = True
        self._has_warned = self._is_busy = False
        self._stacks_of_rises: set[int] = set()  # These are of rises before any training.

    def _is_beyond_step(self) -> bool:
        """Graphs are alive, which is usual in a step, but not if they pile up over many passes."""
        if C.backward_calls() > 1:
            return True  # The mark has been set by whole steps.
        frames = C.current_frames()
        stack = hash(tuple((id(code), offset, id(module)) for code, offset, module in frames))
        has_recurred = stack in self._stacks_of_rises
        self._stacks_of_rises.add(stack)
        return has_recurred and any(module is not None for _, _, module in frames)

    def _horizon(self) -> float:
        """A process that has not risen for this many seconds has stopped growing."""
        return 1 + 3 * self._pace

    def _note_rise(self, size: int) -> None:
        now, calls, earlier_calls = time.monotonic(), C.backward_calls(), self._backward_calls
        self._has_paused |= now - self._risen_at > self._horizon()
        self._pace = max(now - self._risen_at, self._pace / 2) if self._rises else 0
        self._rises += 1
        self._risen_at, self._risen_to, self._backward_calls = now, size, calls
        # The first steps make the gradients and the optimizer's state, and the heap settles.
        is_warming_up = earlier_calls < calls and (earlier_calls == 0 or calls <= _WARM_UP_STEPS)
        if is_warming_up or self._rises <= _WARM_UP_RISES:
            self._base = size
            self._known = self._known_before = _Known(size, self._known.holders)

    def _has_begun_anew(self) -> bool:
        """Growth after a pause, or as training begins or ends, may well have another holder."""
        is_training = self._backward_calls > self._calls_at_search
        return self._has_paused or is_training != self._was_training

    def _is_search_due(self, size: int) -> bool:
        has_grown = size - self._known.size >= max(_LEAST_GROWTH, self._known.size // 4)
        budget = _SHARE_OF_TIME * (time.time() - STARTED)
        is_free = self._has_begun_anew() and self._free_searches > 0
        is_affordable = is_free or self._spent + self._latest_cost <= budget
        return self._rises >= _WARM_UP_RISES + _LEAST_RISES and has_grown and is_affordable

    def _headroom_if_due(self, size: int) -> Headroom | None:
        """Reading it takes a millisecond, so a process that is far from its limit seldom does."""
        is_due = size >= self._size_of_next_reading or time.monotonic() >= self._next_reading
        if self._rises <= _WARM_UP_RISES or not is_due or (room := headroom()) is None:
            return None
        self._most_size = size + room.left
        slack = room.left - _NEAR_LIMIT * room.limit
        self._size_of_next_reading, self._next_reading = size + slack / 8, time.monotonic() + 1
        return room

    def _is_near(self, room: Headroom | None, size: int) -> bool:
        """A process that has not grown by what is left would not fill it either."""
        return (
            room is not None
            and not self._has_warned
            and self._rises >= _WARM_UP_RISES + _LEAST_RISES
            and room.left < min(_NEAR_LIMIT * room.limit, size - self._base)
        )

    def _search(self, size: int, near: Headroom | None) -> dict[str, Any] | None:
        began = time.monotonic()
        # The program's own variables mostly lead to the holder, and are far quicker to search.
        is_brief = near is None and self._is_explained
        # A search that follows closely on another has too little growth of its own to go by.
        is_fresh = size - self._known.size >= _LEAST_GROWTH
        since = self._known if is_fresh else self._known_before
        data = report_growth(near, size - since.size, since.holders, is_brief)
        self._latest_cost = time.monotonic() - began
        self._spent += self._latest_cost
        if data is not None:
            self._free_searches -= self._has_begun_anew()
            is_training = self._backward_calls > self._calls_at_search
            # The holder of before the change may still have grown most, so the next search is free.
            self._has_paused = bool(since.holders) and is_training != self._was_training
            self._calls_at_search, self._was_training = self._backward_calls, is_training
            memory = data["evidence"]["memory"]
            self._is_explained = memory["culprit"] is not None
            if self._is_explained or not is_brief:
                holders = {each["name"]: each["bytes"] for each in memory["holders"]}
                self._known_before, self._known = self._known, _Known(size, holders)
        return data

    @uncompiled
    def on_new_high(self, is_between_steps: bool, size: int) -> int:
        """Returns the next mark."""
        rise = max(_LEAST_RISE, size // 16)
        if self._is_busy:
            return size + rise
        self._is_busy = True
        try:
            # Both marks may be passed at one size.
            is_rise = size > self._risen_to + _MIB and (is_between_steps or self._is_beyond_step())
            if is_rise:
                self._note_rise(size)
            room = self._headroom_if_due(size)
            near = room if self._is_near(room, size) else None
            is_due = near or (is_rise and self._is_search_due(size))
            data = self._search(size, near) if is_due else None
            if is_rise or data:
                kills = kills_in(self._counter) or 0
                C.record_growth(
                    self._horizon(), kills, self._most_size, json.dumps(data) if data else None
                )
            if near and data:
                self._has_warned = True
                self._warn(data)
            return size + (min(rise, max(room.left // 4, _MIB)) if room else rise)
        finally:
            self._is_busy = False
