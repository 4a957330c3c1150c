"""Forward traces on nodes, and the metadata that torch's own code expects there."""

import gc
import weakref

import pytest
import torch

import torchblame
from support import failure_of, mark_at
from torchblame._extension import C


class Payload:
    pass


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def leaf():
    return torch.ones(2, requires_grad=True)


def marks(trace):
    return [mark_at({"file": frame.filename, "line": frame.lineno}) for frame in trace]


@pytest.fixture(params=["private walk", "public walk"])
def watching(request):
    C.force_public_walk(request.param == "public walk")
    with torchblame.detect_anomaly():
        yield
    C.force_public_walk(False)


@pytest.mark.parametrize("op", [torch.exp, Twice.apply, torch.nn.Tanh()])
def test_trace_runs_outermost_first(watching, op):
    def inner():
        yield op(leaf())  # <- inner

    (result,) = inner()  # <- outer
    assert marks(torchblame.trace_of(result))[-2:] == ["outer", "inner"]
    assert torchblame.trace_of(result.grad_fn) == torchblame.trace_of(result)


def test_no_trace_without_a_watched_node():
    unwatched = leaf().exp()
    with torchblame.detect_anomaly():
        assert torchblame.trace_of(unwatched) is None
        assert torchblame.trace_of(leaf()) is None
        assert unwatched.grad_fn.metadata == {}
    with pytest.raises(TypeError, match="tensor or an autograd node, got int"):
        torchblame.trace_of(3)


def test_metadata_is_a_private_dict_that_outlives_the_scope():
    with torchblame.detect_anomaly():
        first, second = leaf().exp(), leaf().exp()
        first.grad_fn.metadata["key"] = 1
        kept = second.grad_fn.metadata
        del second
        later = [leaf().exp() for _ in range(600)]
    kept["mine"] = 2
    assert first.grad_fn.metadata == {"key": 1}
    assert all(each.grad_fn.metadata == {} for each in later)


def test_metadata_of_a_function_stays_readable(watching):
    result = Twice.apply(leaf())
    node = result.grad_fn
    assert node.metadata == {}
    del result
    try:
        assert node.metadata == {}
    except RuntimeError as error:  # Up to torch 2.12 the node dies with its output.
        assert "anomaly metadata" in str(error)


def test_torchs_own_keys_appear_while_its_switch_is_on(watching):
    with torch.autograd.set_detect_anomaly(True):
        x = leaf()
        (slope,) = torch.autograd.grad(x.exp().sum(), x, create_graph=True)  # <- here
    assert any("# <- here" in entry for entry in slope.grad_fn.metadata["traceback_"])
    assert slope.grad_fn.metadata["parent_"].name() == "ExpBackward0"


@pytest.mark.parametrize("fails", [False, True])
def test_a_dropped_graph_frees_its_traces_tensors_and_metadata(fails):
    def build(x):
        hidden = x.exp()
        hidden.grad_fn.metadata["payload"] = payload = Payload()
        (slope,) = torch.autograd.grad(hidden.square().sum(), x, create_graph=True)
        if fails:
            slope.register_hook(lambda grad: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                slope.sum().backward()
        return weakref.ref(payload), weakref.ref(hidden.untyped_storage())

    gc.collect()
    nodes = C.live_nodes()
    with torchblame.detect_anomaly():
        references = build(leaf())
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    assert C.live_nodes() == nodes


def test_an_unused_trace_releases_its_code_and_never_holds_a_module():
    names = {}
    exec("def run(module, x): return module(x)", names)
    module = torch.nn.Tanh()
    with torchblame.detect_anomaly():
        result = names["run"](module, leaf())
    code, module = weakref.ref(names.pop("run").__code__), weakref.ref(module)
    C.sweep_traces()
    assert code() is not None and module() is None
    del result
    with torchblame.detect_anomaly():  # The latest ops are remembered with their lines.
        for _ in range(100_000):
            torch.ones(1)
    C.sweep_traces()
    assert code() is None


def test_a_deep_stack_keeps_its_innermost_frames(watching):
    def descend(depth):
        return descend(depth - 1) if depth else leaf().exp()

    assert len(torchblame.trace_of(descend(500))) == 128


@pytest.mark.skipif(not hasattr(torch.autograd.graph, "node_creation_hook"), reason="torch 2.14")
def test_node_creation_hooks_still_fire(watching):
    seen = []
    with torch.autograd.graph.node_creation_hook(lambda node: seen.append(node.name())):
        leaf().exp()
    assert "ExpBackward0" in seen


def test_code_that_dies_right_after_making_a_view_stays_in_its_trace():
    with torchblame.detect_anomaly():
        view = eval(compile("x.view(2)", "<gone>", "eval"), {"x": leaf()})
        others = [compile("0", f"<other{number}>", "eval") for number in range(100)]
    assert others and torchblame.trace_of(view)[-1].filename == "<gone>"


def test_a_node_of_no_registered_type_has_its_own_metadata():
    with torchblame.detect_anomaly():
        nodes = [leaf().clone()[:1].mul_(2)._base.grad_fn, leaf().nextafter(leaf()).grad_fn]
        doubled = Twice.apply(leaf())  # In torch 2.11 a custom node dies with its output.
        nodes += [torch.autograd.graph.get_gradient_edge(leaf()).node, doubled.grad_fn]
    assert len({id(node.metadata) for node in nodes}) == len(nodes)


def test_modules_are_named_while_no_op_is_watched():
    class Floor(torch.nn.Module):
        def forward(self, x):
            return x // 2

    model = torch.nn.Sequential(torch.nn.Tanh(), Floor())
    report = failure_of(lambda: model(leaf()).sum().backward(), check_nan=False)
    assert report["blame"]["module"] == "1"
