"""Looks at a loader's workers while they keep the process waiting. That takes no thread."""

import os
import time
import traceback
import weakref
from typing import Any

from torch.utils.data._utils import MP_STATUS_CHECK_INTERVAL

from torchblame._extension import C
from torchblame._hangs.account import Account
from torchblame._introspect.frames import Owner, describe
from torchblame._launch.hangs import text_of_account
from torchblame._launch.records import records_of_process
from torchblame._launch.stalls import Report, Stalls
from torchblame._patches.patch import Function, Patch, wrapping
from torchblame._runtime.own_errors import without_failing
from torchblame._util.uncompiled import uncompiled

_SECONDS_BETWEEN_LOOKS = 1.0
_SECONDS_TO_NOTICE = 300  # This is for a loader that has no timeout.


def _waiting_place() -> dict[str, Any] | None:
    own = [each for each in describe(C.current_frames(), False) if each.owner != Owner.FRAMEWORK]
    names = ("file", "line", "function", "column", "end_column")
    return {name: getattr(own[-1], name) for name in names} if own else None


class LoaderWaits:
    def __init__(self, run: str, stalls: Stalls) -> None:
        self._run, self._stalls = run, stalls
        self._since: weakref.WeakKeyDictionary[object, float] = weakref.WeakKeyDictionary()
        self._has_waited = False
        self._of_timeout: Report | None = None
        self.of_interrupt: Report | None = None  # It is shown if the process now ends.
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self._has_waited, self._of_timeout, self.of_interrupt = False, None, None

    def hang_behind(self, error: Exception) -> Report | None:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        is_timeout = (
            frames and frames[-1].f_code.co_qualname == "_MultiProcessingDataLoaderIter._get_data"
        )
        return self._of_timeout if is_timeout else None

    def _look(self, loader: Any) -> None:
        """The worker that has stood longest is the one whose batch is due."""
        records = (
            each for worker in loader._workers for each in records_of_process(self._run, worker.pid)
        )
        texts = [text_of_account(each) for each in records if each.has_account]
        standing = [
            (each.idle, text) for text in texts if (each := Account.read(text)) and each.standing
        ]
        if standing or self._has_waited:
            C.record_awaited_worker(max(standing, default=(0, b""))[1])

    def _explain(self, loader: Any, end: str) -> Report | None:
        seconds = time.monotonic() - self._since[loader]
        return self._stalls.explain_loader(end, seconds, _waiting_place)

    def _note_wait(self, loader: Any) -> None:
        self._look(loader)
        self._has_waited = True
        if time.monotonic() - self._since[loader] >= (loader._timeout / 2 or _SECONDS_TO_NOTICE):
            self._explain(loader, "not_yet")

    def _wait_on(self, loader: Any, wait: Function, seconds: float) -> Any:
        self._since.setdefault(loader, time.monotonic() - min(seconds, _SECONDS_BETWEEN_LOOKS))
        deadline = time.monotonic() + seconds - _SECONDS_BETWEEN_LOOKS
        without_failing(self._note_wait, loader)
        while (left := deadline - time.monotonic()) > 0:
            if (result := wait(loader, min(left, _SECONDS_BETWEEN_LOOKS)))[0]:
                return result
            without_failing(self._note_wait, loader)
        if loader._timeout > 0:
            self._of_timeout = without_failing(self._explain, loader, "timeout")
            del self._since[loader]
        return False, None

    def patch(self) -> Patch:
        @wrapping
        def looking(original: Function) -> Function:
            @uncompiled
            def _try_get_data(loader: Any, timeout: float = MP_STATUS_CHECK_INTERVAL) -> Any:
                try:
                    result = original(loader, min(timeout, _SECONDS_BETWEEN_LOOKS))
                    result = result if result[0] else self._wait_on(loader, original, timeout)
                except (KeyboardInterrupt, SystemExit):
                    if loader in self._since:
                        self.of_interrupt = without_failing(self._explain, loader, "interrupt")
                    raise
                if self._has_waited and result[0]:
                    self._since.pop(loader, None)
                    self._forget()
                    C.record_awaited_worker(b"")
                return result

            return _try_get_data

        path = "_MultiProcessingDataLoaderIter._try_get_data"
        return Patch("torch.utils.data.dataloader", path, looking, "the reports of stuck workers")
