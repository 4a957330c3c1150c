import io

import pytest
import torch
from torch import nn
from torch.export import Dim, export

import torchblame
from support import mark_at, report_of
from torchblame import CheckError
from torchblame.export import add_checks


class Select(nn.Module):
    def forward(self, x, count):
        size = count.item()  # <- item
        torch._check(size >= 2)
        torch._check(size <= 9)
        found = x.nonzero()  # <- nonzero
        torch._check(found.shape[0] <= 6)
        return torch.zeros(size), found


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.select = nn.Parameter(torch.ones(())), Select()

    def forward(self, x, twin, count, other):
        def branch(x, other):
            shift = other.item()  # <- branch
            torch._check(shift >= 1)
            return x + shift

        x = x * self.scale + twin  # <- input
        selected = self.select(x, count)
        return selected, torch.cond(x.sum() > 0, branch, lambda x, _: x * 2, (x, other))  # <- cond


def inputs(size=4, count=3, other=1):
    return torch.ones(size), torch.zeros(size), torch.tensor(count), torch.tensor(other)


def saved_and_loaded(program):
    stream = io.BytesIO()
    torch.export.save(program, stream)
    stream.seek(0)
    return torch.export.load(stream)


def codes(program):
    return [module.code for module in program.graph_module.modules()]


@pytest.fixture(scope="module", params=[False, True], ids=["nonstrict", "strict"])
def program(request):
    batch = {0: Dim("batch", min=3, max=8)}
    return export(Net(), inputs(), dynamic_shapes=(batch, batch, None, None), strict=request.param)


@pytest.mark.parametrize(
    "prepare", [lambda program: program, saved_and_loaded], ids=["live", "loaded"]
)
def test_a_failure_gives_line_value_and_range(program, prepare, request):
    module = prepare(add_checks(program)).module()
    torch.testing.assert_close(module(*inputs(5)), program.module()(*inputs(5)))
    for arguments, mark, text in [
        (inputs(size=9), "input", "size 0 of input x is 9, outside its range [3, 8]"),
        (inputs(size=2), "input", "is 2, outside its range [3, 8]"),
        (inputs(count=1), "item", "the value is 1, outside its range [2, 9]"),
        (inputs(size=7), "nonzero", "size 0 of the result is 7, outside its range [0, 6]"),
    ]:
        with pytest.raises(CheckError) as caught:
            module(*arguments)
        assert text in str(caught.value) and mark_at(report_of(caught.value)["blame"]) == mark
    with pytest.raises(CheckError, match=r"the value is 0, outside its range \[1, inf\]") as caught:
        module(*inputs(other=0))
    # Non-strict export gives the nodes of a branch the line of its `cond`.
    other = "branch" if request.node.callspec.params["program"] else "cond"
    assert mark_at(report_of(caught.value)["blame"]) in ("branch", other)


def test_checks_each_symbol_once_twice_changes_nothing_and_the_original_stays(program):
    before = codes(program), dict(program.range_constraints)
    checked = add_checks(program)
    added = [node for node in checked.graph.nodes if "check_range" in str(node.target)]
    assert len(added) == 3 and all(node.meta["stack_trace"] for node in added)
    assert codes(add_checks(checked)) == codes(checked)
    assert (codes(program), program.range_constraints) == before


def test_unbounded_sizes_get_no_check():
    program = export(nn.ReLU(), (torch.ones(4, 4),), dynamic_shapes=({0: Dim("a"), 1: Dim.AUTO},))
    assert codes(add_checks(program)) == codes(program)


def test_the_users_message_is_kept_where_the_graph_has_it():
    program = export(Select(), (torch.ones(4), torch.tensor(3)))
    assertion = next(node for node in program.graph.nodes if "_assert_scalar" in str(node.target))
    assertion.update_arg(1, "need two")
    with pytest.raises(CheckError, match="need two: the value is 0"):
        add_checks(program).module()(torch.ones(4), torch.tensor(0))


def test_refuses_anything_but_a_program():
    with pytest.raises(TypeError, match=r"expects a torch\.export\.ExportedProgram, got ReLU"):
        add_checks(nn.ReLU())


@pytest.mark.parametrize("strict", [False, True])
def test_checks_and_prints_survive_export_and_saving(strict, capsys):
    below = torchblame.predicate(
        "template <class T> bool below(T x, T top) { return x < top; }", top=1.0
    )

    class Checked(nn.Module):
        def forward(self, x):
            torchblame.debug.print(x)
            torchblame.check(x > 0)  # <- check
            below(x, top=5.0)  # <- predicate
            return x + 1

    program = export(nn.Sequential(Checked()), (torch.ones(2),), strict=strict)
    for module in (saved_and_loaded(program).module(), program.run_decompositions().module()):
        for value, mark in ((-1.0, "check"), (7.0, "predicate")):
            with pytest.raises(CheckError) as caught:
                module(torch.full((2,), value))
            blame = report_of(caught.value)["blame"]
            assert (mark_at(blame), blame["module"]) == (mark, "0")
            assert f"tensor([{value:.0f}., " in capsys.readouterr().out
