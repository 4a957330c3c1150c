"""Keeps torch's own anomaly switch as the program has set it, while the real flag stays on."""

from collections.abc import Callable

from torchblame._extension import C
from torchblame._patches.patch import Function, Patch, wrapping
from torchblame._util.uncompiled import uncompiled


@wrapping
def _set_anomaly_enabled(_: Function) -> Function:
    @uncompiled
    def set_anomaly_enabled(enabled: bool, check_nan: bool = True) -> None:
        C.set_torch_switch(enabled, check_nan)

    return set_anomaly_enabled


def _reading_switch(position: int) -> Callable[[Function], Function]:
    return lambda _: uncompiled(lambda: C.torch_switch()[position])


PATCHES = [
    Patch("torch", "set_anomaly_enabled", _set_anomaly_enabled, "torch's own switch"),
    Patch("torch", "is_anomaly_enabled", _reading_switch(0), "torch's own switch"),
    Patch("torch", "is_anomaly_check_nan_enabled", _reading_switch(1), "torch's own switch"),
]
