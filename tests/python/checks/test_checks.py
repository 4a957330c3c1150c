"""Checks and predicates on the CPU."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torchblame
from support import failure_of, mark_at, python, related_marks
from torchblame import AnomalyWarning, CheckError

IN_RANGE = """
// The last function is the test, and a comment is not: bool f() {}
template <typename T> T half_of(T x) { return x / 2; }
template <typename T>
bool in_range(T x, T low, T high, bool strict) {
  return strict ? low < x && x < high : low <= x && x <= high;
}"""
in_range = torchblame.predicate(IN_RANGE, high=1.0, low=0.0, strict=False)
equal = torchblame.predicate("template <class T> bool equal(T a, T b) { return a == b; }")


def failure(call, *args, **kwargs):
    with pytest.raises(CheckError) as caught:
        call(*args, **kwargs)
    return str(caught.value)


@pytest.mark.parametrize("on_fail", ["raise", "trap"])
def test_a_failure_gives_message_position_count_and_both_lines(on_fail):
    def program():
        scores = torch.arange(6.0, requires_grad=True).view(2, 3) * 2  # <- forward
        torchblame.check((scores < 7).t(), '%s {0} "q"', on_fail)  # <- blame

    report = failure_of(program, raises=CheckError)
    assert report["message"] == 'a check failed: %s {0} "q"'
    assert report["blame"]["label"] == "2 of 6 elements fail, the first at [1, 1]"
    assert (mark_at(report["blame"]), related_marks(report)) == ("blame", {"forward"})


def test_passes_and_warnings():
    for condition in (
        torch.ones(0, 3).bool(),
        torch.tensor([True, False])[::2],
        torch.ones(2, device="meta").bool(),
    ):
        torchblame.check(condition)
    with pytest.warns(AnomalyWarning, match="soft"):
        torchblame.check(torch.tensor(False), "soft", on_fail="warn")


def test_wrapped_and_sparse_conditions_are_not_dropped():
    failure(torch.vmap(lambda x: torchblame.check(x > 0) or x), torch.tensor([1, -1]))
    failure(torchblame.check, torch.tensor([True, False]).to_sparse())


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float64, torch.int8, torch.float8_e5m2]
)
def test_a_predicate_shows_the_values_in_any_dtype(dtype):
    x = torch.tensor([[0, 1], [-2, 1]]).to(dtype).t()
    in_range(x, low=-2)
    assert "first at [0, 1]\n     there: x = -2, high = 1, low = 0, strict = false" in failure(
        in_range, x
    )
    assert "3 of 4 elements" in failure(in_range, x, low=-2.5, high=0, strict=True)


def test_a_predicate_broadcasts_and_promotes():
    equal(torch.arange(3)[:, None].expand(3, 4), torch.arange(3.0)[:, None])
    assert "a = 1, b = 1.5" in failure(equal, torch.tensor([1]), torch.tensor([[1.0], [1.5]]))
    assert "a = 9007199254740993" in failure(equal, torch.tensor(2**53 + 1), torch.tensor(2**53))
    assert "x = 0" in failure(in_range, torch.tensor([0]), low=0.5)


def test_a_predicate_takes_eight_tensors():
    names = [f"x{i}" for i in range(8)]
    source = (
        f"template <class T> bool sums(T {', T '.join(names)}) {{ return {'+'.join(names)} == 8; }}"
    )
    assert "x7 = 2" in failure(
        torchblame.predicate(source), *[torch.ones(2)] * 7, torch.tensor([1, 2])
    )


def test_a_compile_error_is_shown_against_the_users_lines():
    broken = torchblame.predicate("template <class T>\r\nbool f(T x) { return x > limit; }")
    with pytest.raises(ValueError, match=r"(?s)predicate:2:.*limit.*2 \| bool f"):
        broken(torch.ones(1))


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda x: torchblame.check(x), TypeError, "bool tensor, got float32"),
        (lambda x: torchblame.check(True), TypeError, "bool tensor, got bool"),
        (lambda x: torchblame.check(x > 0, on_fail="log"), ValueError, '"raise", "trap" or "warn"'),
        (lambda x: equal(), TypeError, "1 to 8 tensors, got 0"),
        (lambda x: equal(*[x] * 9), TypeError, "1 to 8 tensors, got 9"),
        (lambda x: equal(x), TypeError, "equal takes 2 tensors, got 1"),
        (lambda x: equal(x, x.to("meta")), ValueError, "one device, got cpu and meta"),
        (lambda x: equal(x, x.cfloat()), TypeError, "dtype ComplexFloat"),
        (lambda x: in_range(x, top=2), TypeError, "no keyword 'top'"),
        (lambda x: in_range(x, strict=0.5), TypeError, "must be a bool like its default"),
        (lambda x: torchblame.predicate("x > 0"), ValueError, "must define a function"),
        (lambda x: torchblame.predicate(IN_RANGE, hi=1), ValueError, "no parameter named 'hi'"),
        (lambda x: torchblame.predicate(IN_RANGE, low="0"), TypeError, "bool, an int or a float"),
    ],
)
def test_bad_input_names_the_cause(call, error, text):
    with pytest.raises(error, match=text):
        call(torch.ones(2))


def test_the_cache_is_private_survives_a_race_and_spares_the_compiler(tmp_path):
    program = (
        "import torch, torchblame\n"
        "torchblame.predicate('bool f(float x) { return x; }')(torch.ones(1))"
    )
    cache = tmp_path / "cache"

    def run(**env):
        return python("-c", program, env={"TORCHBLAME_CACHE_DIR": str(cache), **env})

    assert "needs a C++ compiler" in run(CXX="no-such-compiler").stderr
    with ThreadPoolExecutor() as pool:
        assert [done.stderr for done in pool.map(lambda _: run(), range(2))] == ["", ""]
    assert stat.S_IMODE(cache.stat().st_mode) == 0o700 and len(os.listdir(cache)) == 1
    assert run(CXX="no-such-compiler").returncode == 0
    cache.chmod(0o777)
    assert "needs a C++ compiler" in run(CXX="no-such-compiler").stderr
