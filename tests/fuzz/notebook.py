"""Writes down a program's values.

This file is never on a program's stack, where its test for NaN would pass for the program's own.
"""

import hashlib

import numpy
import torch

from fuzz.truth import bytes_of

CAN_BE_HARMED = ("loss", "gradient", "weight", "state", "returned")
FACT = "fact: "


class Notebook:
    """A program calls `note`, which reads memory directly, so that no op looks like a test."""

    def __init__(self, result, truth=None):
        self.result, self.truth = result, truth

    def note(self, name, *values):
        if name.startswith(FACT):
            if self.truth:
                self.truth.tell(name.removeprefix(FACT), *values)
            return
        digest = hashlib.sha256()
        for value in values:
            if not isinstance(value, torch.Tensor):
                digest.update(repr(value).encode())
            elif value.is_sparse:
                digest.update(repr((value.shape, value._version, value.is_coalesced())).encode())
                # These two may lie in larger storages, whose other bytes nothing has written.
                self.read(name, value._indices().clone(), digest)
                self.read(name, value._values().clone(), digest)
            else:
                self.read(name, value, digest)
        self.result.notes.append((name, digest.hexdigest()[:16]))

    def read(self, name, tensor, digest):
        raw = bytes_of(tensor)
        version = None if tensor.is_inference() else tensor._version
        form = (tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad, version)
        digest.update(raw)
        digest.update(repr(form).encode())
        is_judged = name in CAN_BE_HARMED and tensor.dtype == torch.float32
        if is_judged and not numpy.isfinite(numpy.frombuffer(raw, numpy.float32)).all():
            self.result.harmed.add(name)
