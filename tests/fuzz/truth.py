"""What has really happened in a run, worked out from the program's own tensors.

Memory is read directly and judged by NumPy, so that nothing here depends on an op or on torchblame.
"""

import collections
import ctypes
import itertools
import sys
import traceback
from dataclasses import dataclass

import numpy
import torch

MAX_SIGHTINGS = 400
DEVICE_TO_HOST = 2


def bytes_of(tensor):
    """All of a tensor's storage."""
    storage = tensor.untyped_storage()
    if not tensor.is_cuda:
        return ctypes.string_at(storage.data_ptr(), storage.nbytes())
    copy, runtime = ctypes.create_string_buffer(storage.nbytes()), ctypes.CDLL(None)
    source, size = ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes())
    errors = runtime.cudaMemcpyAsync(copy, source, size, DEVICE_TO_HOST, None)
    errors |= runtime.cudaStreamSynchronize(None)
    if errors:
        raise OSError("the card cannot be read")
    return copy.raw


def values_of(tensor):
    """A copy of a tensor's values, or of those of this rank's shard."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    if tensor.is_sparse:
        tensor = tensor._values()
    raw = bytes_of(tensor)
    if tensor.dtype == torch.bfloat16:
        flat = (numpy.frombuffer(raw, numpy.uint16).astype(numpy.uint32) << 16).view(numpy.float32)
    else:
        flat = numpy.frombuffer(raw, str(tensor.dtype).removeprefix("torch."))
    strides = [stride * flat.itemsize for stride in tensor.stride()]
    start = flat[tensor.storage_offset() :]
    return numpy.lib.stride_tricks.as_strided(start, tensor.shape, strides).copy()


def is_finite(values):
    return bool(numpy.isfinite(values).all())


@dataclass(frozen=True)
class Moment:
    backward_calls: int
    updates: int
    is_in_backward: bool


@dataclass(frozen=True)
class Sighting:
    """A tensor or a number as the program has shown it, and how far the run had come."""

    values: numpy.ndarray
    name: str | None
    moment: Moment
    batch: tuple[int, ...]


class Truth:
    """A program tells it things through notes whose names begin with "fact: "."""

    def __init__(self):
        self.modules, self.optimizers, self.inputs = [], [], []
        self.backward_calls = self.updates = 0
        self.losses = collections.defaultdict(list)  # Each line that calls backward has its own.
        self.latest_losses = []
        self.losses_until = {}  # Each backward call has its line's latest losses.
        self.sizes = []  # Each backward call has the largest magnitude of each weight.
        self.sightings = collections.deque(maxlen=MAX_SIGHTINGS)
        self.batch, self.bad_samples, self.rate = (), (), None
        self.holders = {}

    def tell(self, name, *values):
        getattr(self, "_" + name.replace(" ", "_"))(*values)

    def _model(self, modules, optimizers):
        self.modules, self.optimizers = modules, optimizers

    def _input(self, leaf):
        self.inputs = [leaf]

    def _backward(self, loss=None):
        self.backward_calls += 1
        self.sizes.append({name: numpy.abs(each).max() for name, each in self.weights().items()})
        if loss is not None:
            self.latest_losses = self.losses[sys._getframe(3).f_lineno]
            self.latest_losses.append(float(values_of(loss)))
            self.losses_until[self.backward_calls] = self.latest_losses[-17:]

    def _update(self):
        self.updates += 1

    def _rate(self, rate):
        self.rate = rate

    def _batch(self, indices):
        self.batch = tuple(values_of(indices).tolist())

    def _bad_samples(self, *indices):
        self.bad_samples = indices

    def _holder(self, name, tensors):
        self.holders[name] = [each.untyped_storage().nbytes() for each in tensors]

    def _value(self, value):
        # A hook runs on the thread that has called `backward`, or for a GPU on one of autograd's.
        stack = itertools.chain(*map(traceback.walk_stack, sys._current_frames().values()))
        is_in_backward = any(each.f_code is torch.autograd.backward.__code__ for each, _ in stack)
        values = values_of(value) if isinstance(value, torch.Tensor) else numpy.float64(value)
        name = next((name for name, each in self.parameters().items() if each is value), None)
        self.sightings.append(Sighting(values, name, self.now(is_in_backward), self.batch))

    def now(self, is_in_backward=False):
        return Moment(self.backward_calls, self.updates, is_in_backward)

    def parameters(self):
        return {name: each for module in self.modules for name, each in module.named_parameters()}

    def weights(self):
        return {name: values_of(each) for name, each in self.parameters().items()}

    def gradients(self):
        named = self.parameters().items()
        return {name: values_of(each.grad) for name, each in named if each.grad is not None}

    def optimizer_state(self):
        states = (state for each in self.optimizers for state in each.state.values())
        return [each for state in states for each in state.values() if torch.is_tensor(each)]
