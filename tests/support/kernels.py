"""Lets a test see the calls of torch's CPU kernels, also those that no mode is shown."""

import contextlib

import torch


@contextlib.contextmanager
def listening(name, listen):
    """Calls ``listen`` with the arguments of each call of one overload, before that runs."""
    real = torch.library.get_kernel(f"aten::{name}", "CPU")

    def kernel(keys, *args, **kwargs):
        listen(*args, **kwargs)
        return real.call_boxed(keys, *args, **kwargs)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(name, kernel, "CPU", with_keyset=True, allow_override=True)
        yield
