"""Watches the two things for which a process of a run may wait for ever: ranks and workers."""

from collections.abc import Callable

from torchblame._launch.groups import patches_for_groups
from torchblame._launch.loader_waits import LoaderWaits
from torchblame._launch.settings import Settings
from torchblame._launch.stalls import Report, Stalls
from torchblame._patches.patch import Patches
from torchblame._runtime.own_errors import without_failing


class Waiting:
    def __init__(
        self, settings: Settings, fail: Callable[[Report], object], warn: Callable[[Report], object]
    ) -> None:
        self._fail = fail
        self._stalls = Stalls(settings.report, fail, warn)
        self._loaders = LoaderWaits(settings.run, self._stalls)
        self._patches = Patches([*patches_for_groups(self._stalls), self._loaders.patch()])
        self._patches.group().acquire()

    def hang_behind(self, error: Exception) -> Report | None:
        """The report of the hang that an error has ended."""
        return self._loaders.hang_behind(error) or without_failing(self._stalls.hang_behind, error)

    def finish(self, has_failed: bool) -> None:
        is_told = without_failing(self._stalls.leave, None, has_failed)
        if self._loaders.of_interrupt and not is_told:
            self._fail(self._loaders.of_interrupt)
