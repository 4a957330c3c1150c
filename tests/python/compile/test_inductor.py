"""What Inductor must be told, and what it must be spared."""

import torch
from torch._inductor.runtime import benchmarking
from torch._inductor.utils import is_cudagraph_unsafe_fx_node

import torchblame.debug
from support import failure_of


def test_a_callback_is_kept_out_of_cuda_graphs():
    assert torchblame.debug.callback
    node = torch.fx.Graph().call_function(torch.ops.torchblame.callback.default)
    assert is_cudagraph_unsafe_fx_node(node)


def test_the_ops_that_inductor_times_are_not_observed():
    def way_of_birth(run):
        def program():
            run(lambda: made.append(torch.zeros(1).log()))
            torchblame.check_finite(made[-1])

        made = []
        return failure_of(program)["evidence"]["birth"]["way"]

    def timed(work):
        benchmarking.benchmarker.benchmark(work, device="cpu", warmup=1, rep=1)

    assert (way_of_birth(lambda work: work()), way_of_birth(timed)) == ("computed", "outside")
