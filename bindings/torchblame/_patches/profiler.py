"""Steers around a fault of torch's profiler that watching would make more likely."""

import torch.autograd.profiler


def finish_lazy_import() -> None:
    """Does now the import that torch 2.13 puts off until the first ``record_function``.

    With ``with_stack=True``, the profiler reads the name of a module's code after Python has freed
    it, if that module was imported during the profile. Watching changes what the freed memory
    holds, and the profiler raises if that is not UTF-8.
    """
    if load := getattr(torch.autograd.profiler, "_maybe_cupti_monitor", None):
        load()
