"""Opens and closes scopes. The patches are in place only while a scope or a replay needs them."""

import contextlib
import dataclasses
import os
import threading
from collections.abc import Callable, Iterator

from torchblame._extension import C
from torchblame._patches import (
    backward,
    compiler,
    loader,
    optimizer,
    scaler,
    switch,
    worker_errors,
    workers,
)
from torchblame._patches.patch import Patch
from torchblame._util.options import Options


@contextlib.contextmanager
def _applied(patches: list[Patch]) -> Iterator[None]:
    for patch in patches:
        patch.apply()
    yield
    for patch in patches:
        patch.undo()


@contextlib.contextmanager
def _alarm_patches() -> Iterator[None]:
    with _applied([*backward.PATCHES, *scaler.PATCHES]):
        optimizer.install_hooks()
        yield


@contextlib.contextmanager
def _watch_patches() -> Iterator[None]:
    patches = [*switch.PATCHES, *loader.PATCHES, *worker_errors.PATCHES, _WORKER_PATCH]
    with compiler.patched(), _applied(patches):
        yield


class _Shared:
    """Patches that stay for as long as anyone needs them."""

    def __init__(self, install: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        self._install = install
        self.users = 0
        self._installed = contextlib.ExitStack()
        self._new_lock()
        os.register_at_fork(after_in_child=self._new_lock)

    def _new_lock(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        with self._lock:
            if self.users == 0:
                self._installed.enter_context(self._install())
            self.users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self.users -= 1
            if self.users == 0:
                self._installed.close()


alarms = _Shared(_alarm_patches)
_watching = _Shared(_watch_patches)


_open_options: dict[int, Options] = {}  # The key is the id of a scope that watches.


@dataclasses.dataclass(frozen=True)
class Scope:
    """The newest scope has the highest id. One without a policy switches watching off."""

    options: Options
    policy: C.Policy | None
    id: int = dataclasses.field(default_factory=C.next_tick)

    def open(self) -> None:
        if self.policy is not None:
            alarms.__enter__()
            _watching.__enter__()
            _open_options[self.id] = self.options
        C.open_scope(self.id, self.policy)

    def close(self) -> None:
        C.close_scope(self.id)
        if _open_options.pop(self.id, None) is not None:
            _watching.__exit__()
            alarms.__exit__()


def watch_for_good(options: Options) -> None:
    Scope(options, C.Policy(options)).open()


def current_options() -> Options:
    """Those of the newest scope that watches, or the defaults."""
    return max(_open_options.items(), default=(0, Options()))[1]


_WORKER_PATCH = workers.patch(current_options, watch_for_good)
