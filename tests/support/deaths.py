"""Programs that die."""

PRELUDE = """
import ctypes, faulthandler, mmap, os, signal, subprocess, sys, threading, time
import numpy as np
import torch
import torch.multiprocessing as mp
from torch import nn
from torch.utils.data import DataLoader, Dataset

kernels = ctypes.CDLL(os.environ["KERNELS"])
fork = mp.get_context("fork")

def step(weight=torch.ones(2, requires_grad=True)):
    (weight * 2).sum().backward()

def crash():
    kernels.read_at(None)  # <- crash
"""


def death_of(job):
    assert job.report and job.report["kind"] == "death", job.stderr
    return job.report["evidence"]["death"]
