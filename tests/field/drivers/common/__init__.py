"""What the drivers share: a seeded and timed start, the printing of results, and toy data."""

import hashlib
import os
import random

import numpy
import torch


def cpu_seconds():
    """The CPU time of this process and of its finished children, such as a loader's workers."""
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system


def run(work, *arguments):
    """Seeds every generator, calls `work`, and tells the runner how much CPU time it took."""
    random.seed(0)
    numpy.random.seed(0)
    torch.manual_seed(0)
    start = cpu_seconds()
    work(*arguments)
    if path := os.environ.get("FIELD_WORK_SECONDS"):
        with open(path, "a") as file:
            print(cpu_seconds() - start, file=file)


def checksum(tensors):
    """A digest of every bit of the tensors."""
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.detach().flatten().contiguous().view(torch.uint8).numpy())
    return digest.hexdigest()[:16]


def show_training(losses, weights):
    print("losses", losses)
    print("weights", checksum(weights))


def descend(optimizer, loss):
    """Takes one optimizer step, and returns the loss as a number."""
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def clusters(count, features, classes):
    """Noisy points around one centre for each class, and their classes."""
    labels = torch.randint(classes, (count,))
    return torch.randn(classes, features)[labels] * 0.2 + torch.randn(count, features), labels


def smooth_images(count, channels, size):
    """Images of soft blobs, with values between 0 and 1."""
    coarse = torch.rand(count, channels, 4, 4)
    return torch.nn.functional.interpolate(coarse, size=size, mode="bilinear")
