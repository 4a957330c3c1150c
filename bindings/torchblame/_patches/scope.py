"""Makes scopes. The patches are in place only while a scope or a replayed step needs them."""

import weakref

from torchblame._extension import C
from torchblame._patches import (
    backward,
    compiler,
    cuda_graphs,
    deaths,
    findings,
    kept_graphs,
    loader,
    optimizer,
    profiler,
    saving,
    scaler,
    switch,
    to_empty,
    trial_runs,
    worker_errors,
    workers,
)
from torchblame._patches.patch import Patches
from torchblame._util.options import Options


def current_options() -> Options:
    """Those of the newest scope that watches, or the defaults."""
    options: Options = C.newest_options() or Options()
    return options


def _alarm_patches() -> C.PatchGroup:
    optimizer.install_hooks()
    profiler.finish_lazy_import()
    scaler.add_to(_FOR_ALARMS)
    return _FOR_ALARMS.group()


def scope_guard(options: Options, policy: C.Policy | None) -> C.ScopeGuard:
    """A scope that is not open yet. One without a policy switches watching off."""
    outer = C.newest_options()
    if outer and (
        policy is None or (outer.scan, outer.check_nan) != (options.scan, options.check_nan)
    ):
        C.end_journal()  # The next ops may not be written down.
    if policy is not None and (options.check_nan or options.on_finding != "off"):
        C.wrap_tensor_slots()
    if policy is not None and options.on_finding != "off":
        findings.install_hooks()
    patches = [] if policy is None else [_alarm_patches(), _FOR_WATCHING.group()]
    return C.ScopeGuard(policy, options, patches)


def watch_for_good(options: Options, is_of_run: bool = False) -> None:
    policy = C.Policy(options)
    policy.is_of_run = is_of_run
    scope_guard(options, policy).open()


def keep_alarm_patches(user: object) -> None:
    """Lets backward calls and optimizer steps be seen for as long as ``user`` lives."""
    group = _alarm_patches()
    group.acquire()
    weakref.finalize(user, group.release)


_FOR_ALARMS = Patches(backward.PATCHES)
_FOR_WATCHING = Patches(
    [
        *compiler.PATCHES,
        *cuda_graphs.PATCHES,
        *deaths.PATCHES,
        *findings.PATCHES,
        *kept_graphs.PATCHES,
        *loader.PATCHES,
        *optimizer.PATCHES,
        *saving.PATCHES,
        *switch.PATCHES,
        *to_empty.PATCHES,
        *trial_runs.PATCHES,
        *worker_errors.PATCHES,
        workers.patch(current_options, watch_for_good),
    ]
)
