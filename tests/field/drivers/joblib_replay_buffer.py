"""Tries a kernel in a child that crashes, trains in joblib's workers, and then fills a buffer."""

import ctypes
import multiprocessing

import joblib
import torch
from common import clusters, descend, run, show_training

M_MMAP_THRESHOLD = -3


def probe():
    ctypes.string_at(0)


def fit(rate, buffer=None):
    torch.manual_seed(0)
    model = torch.nn.Linear(1024, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    losses = []
    for _ in range(100):
        points, labels = clusters(1024, 1024, 4)
        if buffer is not None:
            buffer.append(points)
        losses.append(descend(optimizer, torch.nn.functional.cross_entropy(model(points), labels)))
    return losses, model


def last_loss(rate):
    return fit(rate)[0][-1]


def main():
    # On glibc's heap, the peak of this buffer differs by half between two unwatched runs.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 20)
    child = multiprocessing.get_context("fork").Process(target=probe)
    child.start()
    child.join()
    print("probe", child.exitcode)
    rates = (0.01, 0.1)
    results = joblib.Parallel(n_jobs=2)(joblib.delayed(last_loss)(rate) for rate in rates)
    losses, model = fit(min(zip(results, rates, strict=True))[1], buffer=[])
    show_training(losses, model.parameters())


if __name__ == "__main__":
    run(main)
