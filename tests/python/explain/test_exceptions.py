"""Context on other people's exceptions."""

import contextlib
import dataclasses
import gc
import pickle
import threading
import weakref
from collections import namedtuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchblame
from support import failure_of, mark_at, related_marks, report_of
from torchblame._introspect.batch import MAX_TEXT, summarise


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.fc = nn.Linear(width, 4)

    def forward(self, x):
        return self.fc(x)  # <- blame


@pytest.fixture
def model():
    return nn.ModuleDict({"body": nn.Sequential(Block(4), Block(5))})


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int


SCOPES = {"step": torchblame.step, "detect_anomaly": torchblame.detect_anomaly}


@pytest.mark.parametrize("scope", SCOPES)
def test_names_the_module_that_a_script_never_passed(model, scope):
    with pytest.raises(RuntimeError) as caught, SCOPES[scope]():
        model["body"](torch.ones(3, 4))
    report = report_of(caught.value)
    assert (mark_at(report["blame"]), report["blame"]["module"]) == ("blame", "body.1.fc")
    assert [(call["name"], call["class"]) for call in report["modules"]] == [
        ("body", "Sequential"),
        ("body.1", "Block"),
        ("body.1.fc", "Linear"),
    ]
    assert (
        "input [3, 4] has 4 in dimension 1, but weight [4, 5] needs 5" in caught.value.__notes__[0]
    )


def test_wrappers_and_shared_modules_get_the_name_that_the_caller_uses():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    first, second = Block(4), Block(4)
    second.fc = first.fc
    wrapped = nn.DataParallel(nn.Sequential(first, checkpoint_wrapper(second)))
    assert failure_of(wrapped.module[1], torch.ones(5))["blame"]["module"] == "1.fc"


@pytest.mark.parametrize(
    "error",
    [
        OSError(2, "gone", "a.txt"),
        Frozen(3),
        UnicodeDecodeError("utf-8", b"x", 0, 1, "bad"),
        ExceptionGroup("both", [ValueError(1), KeyError(2)]),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_exception_keeps_all_that_it_had_and_gains_one_note(error):
    before = error.args, str(error)
    try:
        with torchblame.detect_anomaly(), torchblame.step(index=1), torchblame.step(index=2):
            raise error  # <- blame
    except Exception as caught:
        assert caught is error
    assert (error.args, str(error)) == before
    assert len(error.__notes__) == 1 and "(step 2)" in error.__notes__[0]
    assert (mark_at(report_of(error)["blame"]), report_of(error)["blame"]["step"]) == ("blame", 2)


def test_a_key_error_is_untouched_and_logged_once(caplog):
    for index in range(2):
        with pytest.raises(KeyError) as caught, torchblame.step(), torchblame.step(index=index):
            {}["label"]  # <- blame
        assert (caught.value.args, vars(caught.value)) == (("label",), {})
        blame = report_of(caught.value)["blame"]
        assert (mark_at(blame), blame["step"]) == ("blame", index)
    assert [record.levelname for record in caplog.records] == ["WARNING"] * 2


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit])
def test_exits_pass_untouched(kind):
    with pytest.raises(kind) as caught, torchblame.detect_anomaly(), torchblame.step():
        raise kind
    assert vars(caught.value) == {} and torchblame.report_of(caught.value) is None


def test_a_failure_of_ours_never_replaces_the_users(monkeypatch, own_errors):
    calls = []
    monkeypatch.setattr("torchblame._runtime.annotate.describe", lambda _: calls.append(1) or 1 / 0)
    with pytest.raises(ValueError, match="mine") as caught, torchblame.step():
        raise ValueError("mine")
    assert calls == [1] and caught.value.__context__ is None
    assert ["ZeroDivisionError" in line for line in own_errors()] == [True]


def test_errors_survive_pickling_with_their_report():
    for program in (
        lambda: torch.ones(2) @ torch.ones(3),
        lambda: torchblame.check_finite(torch.zeros(1).log()),
        lambda: torchblame.check(torch.tensor(False)),
    ):
        with pytest.raises(Exception) as caught, torchblame.detect_anomaly():
            program()
        copy = pickle.loads(pickle.dumps(caught.value))
        assert type(copy) is type(caught.value) and str(copy) == str(caught.value)
        assert report_of(copy) == report_of(caught.value)


def test_the_decorator_counts_calls_and_steps_are_per_thread():
    @torchblame.step()
    def run(fails):
        assert not fails

    run(False), run(False)
    assert failure_of(run, True)["blame"]["step"] == 2
    reports = []
    with torchblame.step(index=9):
        thread = threading.Thread(target=lambda: reports.append(failure_of(int, "x")))
        thread.start()
        thread.join()
    assert reports[0]["blame"]["step"] is None
    with pytest.raises(TypeError, match=r"write @step\(\)"):
        torchblame.step(lambda: None)


def test_the_step_of_a_birth_is_not_that_of_its_harm():
    def program():
        with torchblame.step(index=3):
            logs = torch.zeros(1).log()
        with torchblame.step(index=4):
            torchblame.check_finite(logs)

    assert failure_of(program)["blame"]["step"] == 3


def test_a_handled_error_keeps_no_tensor_alive(model):
    def attempt(references):
        x = torch.ones(3, 4)
        references.append(weakref.ref(x))
        with torchblame.step(model, batch={"x": x}):
            model["body"](x) if len(references) == 1 else {}[0]

    references = []
    gc.disable()
    try:
        with torchblame.detect_anomaly():
            for _ in range(2):
                with contextlib.suppress(RuntimeError, KeyError):
                    attempt(references)
            assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("call", "label"),
    [
        (
            lambda x: F.embedding(torch.tensor([[0, 5]]), x),
            "indices[0, 1] is 5, but the embedding has 2 rows",
        ),
        (
            lambda x: F.cross_entropy(x, torch.tensor([-100, 3])),
            "target[1] is 3, but the input has 3 classes",
        ),
        (
            lambda x: x[:, torch.tensor([-3, -4])],
            "index[1] is -4, but dimension 1 of [2, 3] has size 3",
        ),
        (lambda x: x.gather(-1, torch.tensor([[0], [-1]])), "index[1, 0] is -1"),
        (lambda x: x.index_select(0, torch.tensor([2], dtype=torch.int32)), "index[0] is 2"),
        (lambda x: x.scatter(0, torch.tensor([[7]]), 1.0), "index[0, 0] is 7"),
        (
            lambda x: x + torch.ones(2, 4),
            "left operand [2, 3] has 3 in dimension 1, but right operand [2, 4] needs 4",
        ),
        (lambda x: torch.cat([x, torch.ones(5, 4)]), "tensors[0] [2, 3] has 3 in dimension 1"),
        (lambda x: x @ x.T.double(), "left operand is float32, but right operand is float64"),
        (
            lambda x: nn.Conv1d(4, 4, 1, groups=2)(x),
            "input [2, 3] has 2 in dimension 0, but weight [4, 2, 1] needs 4",
        ),
    ],
)
def test_points_out_the_bad_index_or_the_mismatched_pair(call, label):
    assert label in failure_of(call, torch.ones(2, 3))["blame"]["label"]


@pytest.mark.parametrize(
    "reject",
    [
        lambda x: torch.multinomial(x, 1),
        lambda x: torch.distributions.Categorical(x, validate_args=True),
        lambda x: F.binary_cross_entropy(x, torch.ones(2)),
        lambda x: torch.linalg.cholesky(x.diag()),
        lambda x: int(x.sum().item()),
    ],
)
def test_a_rejected_value_is_blamed_on_its_birth(reject):
    def program():
        shares = torch.zeros(2) / 0  # <- blame
        reject(shares * 2)

    report = failure_of(program)
    assert (report["kind"], mark_at(report["blame"])) == ("exception", "blame")


def test_another_error_only_lists_the_nans_that_are_alive():
    def program():
        torch.full((2,), -1.0).log()  # <- dead
        alive = torch.zeros(2) / 0  # <- alive
        alive + torch.ones(3)  # <- blame

    gc.collect()
    report = failure_of(program)
    assert mark_at(report["blame"]) == "blame"
    assert "alive" in related_marks(report) and "dead" not in related_marks(report)


def test_a_batch_is_summarised_with_its_ids():
    Pair, Record = namedtuple("Pair", "x y"), dataclasses.make_dataclass("Record", ["name"])
    batch = {
        "ids": torch.tensor([4, 9]),
        "pair": Pair(torch.ones(2, 3), np.ones(2)),
        "more": [Record("a"), (1.5, None)],
    }
    assert summarise(batch) == (
        "{'ids': int64[2] cpu = [4, 9], 'pair': Pair(x=float32[2, 3] cpu, y=ndarray float64[2]), "
        "'more': [Record(name='a'), (1.5, None)]}"
    )


def test_a_hostile_batch_is_cut_and_never_consumed():
    class Hostile:
        __repr__ = __len__ = __iter__ = __getattr__ = lambda *_: 1 / 0

    cycle, deep, numbers = [], [], iter(range(3))
    cycle.append(cycle)
    for _ in range(10_000):
        deep = [deep]
    text = summarise(
        [
            cycle,
            deep,
            Hostile(),
            numbers,
            "x" * 10**7,
            10**10_000,
            [0] * 10**6,
            torch.ones(2, device="meta"),
        ]
    )
    assert text.startswith("[[[...]], [[[[...]]]], <") and "999992 more" in text and "meta" in text
    assert next(numbers) == 0
    assert len(summarise([[["y" * 50] * 99] * 99] * 99)) < MAX_TEXT + 10
