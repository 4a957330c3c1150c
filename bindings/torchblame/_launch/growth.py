"""Searches for the holders of memory while a process keeps growing, as a kill leaves no time."""

import json
import time
from collections.abc import Callable
from typing import Any

from torchblame._extension import C
from torchblame._launch import STARTED
from torchblame._runtime.out_of_memory import report_growth
from torchblame._util.headroom import Headroom, headroom, kills_in
from torchblame._util.uncompiled import uncompiled

_MIB = 1 << 20
_LEAST_RISE, _LEAST_GROWTH = 32 * _MIB, 128 * _MIB
_WARM_UP_RISES, _LEAST_RISES = 2, 3
_SHARE_OF_TIME = 0.005
_NEAR_LIMIT = 0.1  # A process is near its limit when less than this share of it is left.


class Growth:
    """It is told each time that the process has passed the mark that it has last set."""

    def __init__(self, counter_of_kills: str, warn: Callable[[dict[str, Any]], object]) -> None:
        self._counter, self._warn = counter_of_kills, warn
        self._rises = self._base = self._searched_size = 0
        self._risen_at = time.monotonic()
        self._pace = 0.0  # The latest rises have been this many seconds apart.
        self._spent = self._latest_cost = 0.0
        self._is_explained = True
        self._has_warned = self._is_busy = False

    def _note_rise(self, size: int) -> None:
        now = time.monotonic()
        self._pace = max(now - self._risen_at, self._pace / 2) if self._rises else 0
        self._risen_at = now
        self._rises += 1
        # The first steps make the gradients and the optimizer's state.
        if self._rises <= _WARM_UP_RISES:
            self._base = self._searched_size = size

    def _is_search_due(self, size: int) -> bool:
        has_grown = size - self._searched_size >= max(_LEAST_GROWTH, self._searched_size // 4)
        budget = _SHARE_OF_TIME * (time.time() - STARTED)
        is_affordable = not self._spent or self._spent + self._latest_cost <= budget
        return self._rises >= _WARM_UP_RISES + _LEAST_RISES and has_grown and is_affordable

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
        data = report_growth(near, is_brief=near is None and self._is_explained)
        self._latest_cost = time.monotonic() - began
        self._spent += self._latest_cost
        if data is not None:
            self._is_explained = data["evidence"]["memory"]["culprit"] is not None
            self._searched_size = size if self._is_explained else self._searched_size
        return data

    @uncompiled
    def on_new_high(self, is_between_steps: bool, size: int) -> int:
        """Returns the next mark."""
        rise = max(_LEAST_RISE, size // 16)
        if self._is_busy:
            return size + rise
        self._is_busy = True
        try:
            if is_between_steps:
                self._note_rise(size)
            room = headroom() if self._rises > _WARM_UP_RISES else None
            near = room if self._is_near(room, size) else None
            is_due = near or (is_between_steps and self._is_search_due(size))
            data = self._search(size, near) if is_due else None
            if is_between_steps or data:
                kills = kills_in(self._counter) or 0
                C.record_growth(1 + 3 * self._pace, kills, json.dumps(data) if data else None)
            if near and data:
                self._has_warned = True
                self._warn(data)
            return size + (min(rise, max(room.left // 4, _MIB)) if room else rise)
        finally:
            self._is_busy = False
