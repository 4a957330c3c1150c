import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, get_worker_info

from support.findings import Programs, adam, assert_found, assert_quiet

programs = Programs()
fault, look_alike = programs.fault, programs.look_alike


class Noise:
    def __init__(self, generator):
        self.generator = generator

    def __call__(self):
        if isinstance(self.generator, torch.Generator):
            return torch.rand((), generator=self.generator).item()
        return self.generator.random()


class Rows(Dataset):
    def __init__(self, *transforms):
        self.transforms = list(transforms)

    def __len__(self):
        return 32

    def __getitem__(self, index):
        return torch.full((6,), index / 32 + sum(each() for each in self.transforms))  # <- sample


def fit_on(loader, epochs=2, before=lambda epoch: None):
    model = nn.Linear(6, 1)
    optimizer = adam(model)
    for epoch in range(epochs):
        before(epoch)
        for x in loader:  # <- loop
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()


def on_workers(rows, **options):
    loader = DataLoader(
        rows, batch_size=4, num_workers=2, multiprocessing_context="fork", **options
    )
    fit_on(loader, epochs=1)


def sampled(**options):
    sampler = DistributedSampler(Rows(), 2, 0, **options)
    return DataLoader(Rows(), batch_size=4, sampler=sampler)


@fault("repeated-data", "dataset.transforms[0].generator", line="sample")
def a_generator_of_numpy():
    on_workers(Rows(Noise(np.random.default_rng())))


@fault("repeated-data", "draw the same random numbers", line="sample")
def a_generator_of_torch():
    on_workers(Rows(Noise(torch.Generator())))


@fault("repeated-data", "made with random", line="sample")
def one_seed_for_all_workers():
    on_workers(Rows(random.random), worker_init_fn=lambda _: random.seed(1))


@fault("repeated-data", "each epoch has the same order", "set_epoch", line="loop")
def no_epoch_is_set():
    fit_on(sampled())


@look_alike
def the_global_generators():
    on_workers(Rows(random.random, np.random.rand, lambda: torch.rand(()).item()))


@look_alike
def a_generator_that_is_seeded_in_each_worker():
    noise = Noise(random.Random(0))
    on_workers(Rows(noise), worker_init_fn=lambda _: noise.generator.seed(get_worker_info().seed))


@look_alike
def a_generator_that_is_seeded_for_each_sample():
    class Seeded(Rows):
        def __getitem__(self, index):
            self.transforms[0].generator.seed(index)
            return super().__getitem__(index)

    on_workers(Seeded(Noise(np.random.RandomState(0))))


@look_alike
def a_generator_that_is_not_used():
    rows = Rows()
    rows.generator = np.random.default_rng(0)
    on_workers(rows)


@look_alike
def epochs_are_set_after_a_look_at_one_batch():
    loader, held_out = sampled(), sampled(seed=5)
    next(iter(loader))
    fit_on(loader, 3, lambda epoch: (list(held_out), loader.sampler.set_epoch(epoch)))


@look_alike
def a_sampler_that_does_not_shuffle():
    fit_on(sampled(shuffle=False))


@pytest.mark.parametrize("program", programs.faulty)
def test_a_fault_is_found(program):
    assert_found(program)


@pytest.mark.parametrize("program", programs.healthy)
def test_a_look_alike_is_not(program):
    assert_quiet(program)
