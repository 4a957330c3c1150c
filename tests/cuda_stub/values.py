"""Gives torch's kernels their values, which the stub would leave out.

Each CUDA kernel still runs, so it checks its arguments, allocates and launches as on a card. The
CPU's kernel is then queued on the same stream, over the same memory.
"""

import contextlib
import ctypes
import functools
import threading
import warnings
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map

from cuda_stub import kill, library

DEVICE_ASSERT = 710
WITHOUT_VALUES = (
    "empty",
    "resize",
    "set_",
    "record_stream",
    "is_",
    "_local_scalar",
    "_efficientzero",
)

_queued = []
_registrations = torch.library.Library("aten", "IMPL")


class _Thread(threading.local):
    is_in_kernel = False


_thread = _Thread()


def on_host(value):
    """A tensor on the CPU over the memory of one on the stub. It does not keep that allocated."""
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if isinstance(value, torch.Generator):
        return None
    return _alias_of(value) if isinstance(value, torch.Tensor) and value.is_cuda else value


def _alias_of(value):
    start = value.const_data_ptr() if hasattr(value, "const_data_ptr") else value.data_ptr()
    span = 1 + sum(
        (size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True)
    )
    storage = torch._C._construct_storage_from_data_pointer(
        library.stub_readable(ctypes.c_void_p(start)) or 0,
        torch.device("cpu"),
        max(span, 0) * value.itemsize,
    )
    alias = torch.empty(0, dtype=value.dtype, device="cpu")
    return (
        alias.set_(storage, 0, value.shape, value.stride())
        if value.numel()
        else alias.view(value.shape)
    )


def _run(number, *_):
    # The op may have been launched in inference mode.
    with warnings.catch_warnings(action="ignore"), torch.inference_mode():
        _queued[int(number)]()
    return number


@ctypes.CFUNCTYPE(None, ctypes.c_long)
def _run_queued(number):
    was_in_kernel, _thread.is_in_kernel = _thread.is_in_kernel, False
    try:
        # What runs inside one of torch's ops is not watched, as a kernel is not.
        torch.ops.aten._foobar(torch.tensor(number, device="cpu"))
    except (IndexError, RuntimeError) as error:
        print("Assertion failed:", error)
        kill(DEVICE_ASSERT)
    _thread.is_in_kernel = was_in_kernel


@contextlib.contextmanager
def _seeded_as(seed):
    state = torch.default_generator.get_state()
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        torch.default_generator.set_state(state)


def _seed_of(op, values):
    if torch.Tag.nondeterministic_seeded not in op.tags or torch.cuda.is_current_stream_capturing():
        return 0
    given = (each for each in values if isinstance(each, torch.Generator))
    generator = next(given, torch.cuda.default_generators[torch.cuda.current_device()])
    return (generator.initial_seed() + generator.get_offset()) % 2**63


def _reads_values_on_host(op, values):
    if op._opname.startswith(("index", "_index_put")):
        return any(getattr(each, "dtype", None) == torch.bool and each.dim() for each in values)
    tags = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
    is_solver = "linalg" in op._opname and "norm" not in op._opname
    return is_solver or bool(tags & set(op.tags))


def _compute_now(op, args, kwargs):
    torch.cuda.current_stream().synchronize()
    results = op(*tree_map(on_host, args), **tree_map(on_host, kwargs))
    if op._schema.is_mutable:
        return args[0]
    return tree_map(lambda each: each.cuda() if isinstance(each, torch.Tensor) else each, results)


def _call_real(op, real, keys, args, kwargs):
    """A kernel in Python is given a wrapped number as a number, and must wrap it again."""

    def as_declared(value, argument):
        if not isinstance(argument.type, torch.TensorType) or isinstance(
            value, torch.Tensor | None
        ):
            return value
        tensor = next(each for each in args if isinstance(each, torch.Tensor))
        return torch.tensor(value, device="cpu").to(torch.result_type(tensor, value))

    return real.call_boxed(keys, *map(as_declared, args, op._schema.arguments), **kwargs)


def _written_by(op, given, named, targets):
    """The start and the length of each storage that an op writes, and the number of those."""
    pairs = zip(op._schema.arguments, given, strict=False)
    updated = [value for argument, value in pairs if argument.is_write]
    tensors = tree_leaves([updated, named.get("out"), targets])
    storages = [each.untyped_storage() for each in tensors if isinstance(each, torch.Tensor)]
    numbers = [number for each in storages for number in (each.data_ptr(), each.nbytes())]
    return (ctypes.c_long * len(numbers))(*numbers), ctypes.c_long(len(storages))


def _on_cpu(op):
    if op is not torch.ops.aten._fused_dropout.default:
        return op
    return lambda x, kept, *_: torch.native_dropout(x, 1 - kept, True)


def _launch(op, real, keys, *args, **kwargs):
    values = tree_leaves((args, kwargs))
    if _thread.is_in_kernel:
        return _call_real(op, real, keys, args, kwargs)
    if _reads_values_on_host(op, values):
        return _compute_now(op, args, kwargs)
    seed = _seed_of(op, values)
    _thread.is_in_kernel = True
    library.stub_mute(True)
    try:
        results = _call_real(op, real, keys, args, kwargs)
    finally:
        library.stub_mute(False)
        _thread.is_in_kernel = False
    to_host = op is torch.ops.aten.copy_.default and not args[0].is_cuda

    def as_launched(value):
        # torch's allocator, and not the copy, keeps pinned memory from being used again.
        if (
            to_host
            and value is args[0]
            and library.stub_is_pinned(ctypes.c_void_p(value.data_ptr()))
        ):
            return _alias_of(value)
        is_read_now = isinstance(value, torch.Tensor) and not value.is_cuda and not to_host
        return value.clone() if is_read_now else on_host(value)

    given, named = tree_map(as_launched, args), tree_map(as_launched, kwargs)
    targets = [
        None if any(each is value for value in values) else on_host(each)
        for each in tree_leaves(results)
    ]

    def compute():
        with _seeded_as(seed):
            computed = tree_leaves(_on_cpu(op)(*given, **named))
        for target, value in zip(targets, computed, strict=False):
            if (
                isinstance(value, torch.Tensor)
                and target is not None
                and target.shape == value.shape
            ):
                target.copy_(value)

    _queued.append(compute)
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    number = ctypes.c_long(len(_queued) - 1)
    library.stub_enqueue(stream, _run_queued, number, *_written_by(op, given, named, targets))
    if to_host and not any(args[2:]):
        library.stub_wait_for(stream)
    return results


def _needs_values(name):
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
    on_cpu = ("CPU", "CompositeExplicitAutograd", "CompositeImplicitAutograd")
    stem = name.removeprefix("aten::")
    return stem in ("copy_", "_fused_dropout") or (
        stem != name
        and not stem.startswith(WITHOUT_VALUES)
        and has_kernel("CUDA")
        and any(map(has_kernel, on_cpu))
    )


def install():
    # These frames stand for torch's kernel, so an error that leaves them must not be blamed there.
    as_torchs = str(Path(torch.__file__).with_name("_stub_kernel.py"))
    for function in (_launch, _call_real):
        function.__code__ = function.__code__.replace(co_filename=as_torchs)
    with warnings.catch_warnings(action="ignore"):
        _registrations.impl("_foobar", _run, "CPU", allow_override=True)
        for name in filter(_needs_values, torch._C._dispatch_get_all_op_names()):
            stem, _, overload = name.removeprefix("aten::").partition(".")
            op = getattr(getattr(torch.ops.aten, stem), overload or "default")
            if not op.is_view:
                kernel = functools.partial(_launch, op, torch.library.get_kernel(op, "CUDA"))
                _registrations.impl(op, kernel, "CUDA", with_keyset=True, allow_override=True)
