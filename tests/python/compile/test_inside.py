"""The line inside compiled code."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from support import failure_of, mark_at, python, run_watched, text_of, write_script
from support.compiled import (
    FAULTS,
    WIDTH,
    Logarithm,
    Root,
    Scaled,
    alarm_of,
    aot_eager,
    by_blocks,
    healthy,
    train,
    with_row,
)


def essence(report):
    blame = report["blame"]
    place = [blame[key] for key in ("line", "column", "module", "function", "phase", "op", "label")]
    return report["message"], place, report["facts"], report["help"]


@pytest.mark.parametrize("build", FAULTS)
def test_the_report_is_that_of_uncompiled_code(build, scan):
    def nested():
        return nn.Sequential(nn.Identity(), build())

    report = alarm_of(nested, FAULTS[build], scan=scan)
    assert mark_at(report["blame"]) == "blame", text_of(report)
    assert report["evidence"]["birth"]["moment"]["optimizer_steps"] == 2
    assert "torch_dynamo_resume" not in text_of(report) and "changed" not in text_of(report)
    if build.__name__ != "Chosen":  # Even uncompiled, `cond` compiles its branches.
        assert essence(report) == essence(alarm_of(nested, FAULTS[build], lambda model: model))


@pytest.mark.parametrize(("build", "bad"), [(Logarithm, -1.0), (Root, 0.0)])
def test_inductor_with_dynamic_shapes(build, bad, scan):
    def program():
        train(torch.compile(build(), dynamic=True), [healthy(3), healthy(5), with_row(bad, 7)])

    assert mark_at(failure_of(program, scan=scan)["blame"]) == "blame"


class Shifted(Scaled):
    def __init__(self, shift):
        super().__init__()
        self.root = Root()
        self.register_buffer("shift", torch.tensor(shift))

    def forward(self, x):
        return self.root(x * self.shift) * self.gain + 1


def test_blocks_that_share_a_graph_are_told_apart(scan):
    def build():
        return nn.Sequential(*map(Shifted, (1.0, 1.0, 0.0, 1.0)))

    blame = alarm_of(build, 1.0, by_blocks, scan=scan)["blame"]
    assert (mark_at(blame), blame["module"]) == ("blame", "2.root")


def test_a_module_that_is_only_passed_in_is_not_taken_for_the_traced_one():
    def program():
        pair = nn.ModuleDict({"first": Logarithm(), "second": Logarithm()})
        apply = aot_eager(lambda module, x: module(x))
        apply(pair["first"], healthy()).sum().backward()
        apply(pair["second"], -healthy()).sum().backward()

    blame = failure_of(program)["blame"]
    assert mark_at(blame) == "blame" and blame["module"] != "first"


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_compiled_block_inside_an_uncompiled_checkpoint(is_reentrant, scan):
    def prepare(model):
        block = aot_eager(model)
        return lambda x: checkpoint(block, x.requires_grad_() * 1, use_reentrant=is_reentrant)

    assert mark_at(alarm_of(Root, 0.0, prepare, scan=scan)["blame"]) == "blame"


def test_an_input_that_the_graph_does_not_save(scan):
    def prepare(model):
        @aot_eager
        def loss(first, second):
            return (first + second).sqrt()  # <- blame

        return lambda x: loss(x * model.gain, x * 2)

    assert mark_at(alarm_of(Scaled, 0.0, prepare, scan=scan)["blame"]) == "blame"


def test_an_input_that_the_graph_overwrites():
    class Overwriting(Scaled):
        def forward(self, x):
            x.log_()
            x /= x.sum(1, keepdim=True)  # <- blame
            return x * self.gain

    assert mark_at(alarm_of(Overwriting, 1.0)["blame"]) == "blame"


def test_a_value_that_only_spoils_running_statistics():
    class Unread(nn.BatchNorm1d):
        def forward(self, x):
            logs = x.log()  # <- blame
            return super().forward(logs).nan_to_num().detach() * self.weight

    report = alarm_of(lambda: Unread(WIDTH), -1.0)
    assert mark_at(report["blame"]) == "blame" and "buffer running_" in report["message"]


def test_a_nan_in_the_data_has_its_first_line_and_its_sample(scan):
    def program():
        data = healthy(12).tolist()
        data[7][0] = math.nan
        train(aot_eager(Logarithm()), DataLoader(list(torch.tensor(data)), batch_size=3))

    report = failure_of(program, scan=scan)
    assert "arrived" in report["message"] and report["samples"] == ["7"], text_of(report)


def test_a_nan_from_before_the_graph_keeps_its_line(scan):
    def prepare(model):
        compiled = aot_eager(model)
        return lambda x: compiled(x.sqrt() + 1)  # <- before

    assert mark_at(alarm_of(Logarithm, -1.0, prepare, scan=scan)["blame"]) == "before"


@pytest.mark.filterwarnings("ignore")
def test_the_score_function_of_flex_attention():
    def spoil(score, *_):
        return (score - 100).sqrt()  # <- blame

    def program():
        x, gain = torch.rand(1, 1, 8, 16), torch.ones(1, requires_grad=True)
        attend = aot_eager(lambda x: flex_attention(x, x, x, score_mod=spoil))
        (attend(x) * gain).sum().backward()

    assert mark_at(failure_of(program)["blame"]) == "blame"


def test_a_fault_that_depends_on_inductors_own_random_numbers(scan):
    class Fusion(Scaled):
        def forward(self, x):
            codes = F.dropout(x * self.gain, 0.1) + torch.randn_like(x)
            kept = (torch.rand(3, WIDTH) > 0.35).float()
            return (codes * kept).sum(1) / kept.sum(1)  # <- blame

    def program():
        train(torch.compile(Fusion()), (healthy() for _ in range(500)))

    assert mark_at(failure_of(program, scan=scan)["blame"]) == "blame"


def test_an_overflow_that_a_fused_kernel_does_not_have_is_not_blamed(scan):
    class Wide(Scaled):
        def forward(self, x):
            power = (x.half() * 300).square() / 90000
            return (power - power.mean()) * x.half().sqrt() * self.gain  # <- blame

    report = alarm_of(Wide, -1.0, torch.compile, scan=scan)
    assert "the square root of a negative number" in report["message"]
    assert "in float32" in text_of(report) and "is finite" not in text_of(report)


def test_a_fault_that_only_the_fused_kernel_has_is_called_that():
    class Angles(Scaled):
        def forward(self, x):
            level = x.bfloat16()
            return (level / level.amax(1, keepdim=True) + 1e-3).acos() * self.gain  # <- blame

    report = alarm_of(Angles, 1.0, torch.compile)
    assert mark_at(report["blame"]) == "blame"
    assert "uncompiled on the same inputs, the graph is finite" in text_of(report)


RANKS = """
    import os, sys, torch, torch.distributed as dist
    from torch import nn
    from torch.distributed.fsdp import fully_shard

    class Block(nn.Linear):
        def forward(self, x):
            hidden = super().forward(x)
            size = hidden.square().sum(1, keepdim=True).sqrt()  # <- blame
            return hidden / (size + 1e-6)

    def work(rank):
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        model = nn.Sequential(Block(600, 600, bias=False), nn.Linear(600, 600), nn.Linear(600, 1))
        if sys.argv[1] == "ddp":
            model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
            model = torch.compile(model, backend="aot_eager")
        else:
            model[0].compile(backend="aot_eager")
            for part in (model[0], model):
                fully_shard(part, mesh=dist.init_device_mesh("cpu", (2,)))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step in range(4):
            x = torch.randn(4, 600)
            x[3] *= (rank, step) != (0, 2)
            model(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    if __name__ == "__main__":
        torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
"""


@pytest.mark.parametrize(("way", "mode"), [("ddp", "at_backward"), ("fsdp2", "every_op")])
def test_ranks(way, mode, tmp_path):
    script = write_script(tmp_path, RANKS)
    done, report = run_watched(
        script, way, launcher=["--scan", mode], env={"GLOO_SOCKET_IFNAME": "lo"}
    )
    assert (mark_at(report["blame"]), report["blame"]["module"]) == ("blame", "0"), done.stderr


def test_the_cache_of_an_unwatched_run_is_hit_and_the_line_is_found(tmp_path):
    script = write_script(tmp_path, """
        import torch
        from torch._dynamo.utils import counters

        @torch.compile
        def root(x):
            return (x * 2).sqrt()  # <- blame

        for value in (1.0, 0.0):
            root(torch.full((3,), value, requires_grad=True)).sum().backward()
            print(counters["aot_autograd"]["autograd_cache_hit"], flush=True)
    """)  # fmt: skip
    cache = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    assert python(script, env=cache).stdout.split()[0] == "0"
    done, report = run_watched(script, env=cache)
    assert (done.stdout.split()[0], mark_at(report["blame"])) == ("1", "blame")


class Segments(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(2, WIDTH)

    def forward(self, ids):
        segment = ids.cumsum(0)  # <- made
        return self.table(segment).sum()  # <- blame


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_bad_index_has_its_line_its_value_and_its_origin(backend, scan):
    def program():
        model = torch.compile(Segments(), backend=backend)
        model(torch.tensor([0, 1, 0]))
        model(torch.tensor([0, 1, 1]))

    report = failure_of(program, scan=scan)
    assert (mark_at(report["blame"]), report["blame"]["module"]) == ("blame", "table")
    assert "indices[2] is 2" in text_of(report) and "made" in map(mark_at, report["related"])


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_bad_shape_at_trace_time_has_its_line_and_its_origin(dynamic):
    class Flattened(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(WIDTH, 2)

        def forward(self, x):
            wide = torch.cat([x, x], 1)  # <- made
            return self.head(wide)  # <- blame

    def program():
        aot_eager(Flattened(), dynamic=dynamic)(healthy())

    report = failure_of(program)
    assert (mark_at(report["blame"]), report["blame"]["module"]) == ("blame", "head")
    assert "made" in map(mark_at, report["related"]) and "convert_frame" not in text_of(report)


def test_a_bad_shape_inside_a_checkpoint_at_trace_time_has_its_line():
    def inner(x):
        return x @ x  # <- blame

    compiled = aot_eager(functools.partial(checkpoint, inner, use_reentrant=False), fullgraph=True)
    assert mark_at(failure_of(compiled, healthy().requires_grad_())["blame"]) == "blame"


def test_an_error_in_a_compiled_backward_has_its_forward_line():
    class Picking(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, index):
            ctx.save_for_backward(index)
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            return gradient.index_select(0, *ctx.saved_tensors), None  # <- inside

    @aot_eager
    def picked(x, index):
        doubled = Picking.apply(x, index)  # <- blame
        return doubled.sum()

    report = failure_of(
        lambda: picked(healthy().requires_grad_(), torch.tensor([0, 1, 7])).backward()
    )
    marks = {mark_at(place) for place in (report["blame"], *report["related"])}
    assert report["kind"] == "backward_error" and "blame" in marks, text_of(report)


def test_other_numbers_inside_attention_still_give_the_line_and_are_mentioned():
    class Attending(Root):
        def forward(self, x):
            parts = (x * self.gain)[None, None].expand(3, 1, 1, 3, WIDTH)
            attended = F.scaled_dot_product_attention(*parts, dropout_p=0.5)[0, 0]
            return super().forward(F.dropout(attended + 1, 0.5) * x.sign() + x)

    report = alarm_of(Attending, 0.0, torch.compile)
    assert mark_at(report["blame"]) == "blame" and "may have been other ones" in text_of(report)
