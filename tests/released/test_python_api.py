"""A program that was written against a release keeps working."""

import functools
import importlib
import inspect

import pytest
import torch

import torchblame
from support import python, write_script

SIGNATURES = {
    "check": lambda cond, message="", on_fail="raise": ...,
    "check_finite": lambda tensor: ...,
    "detect_anomaly": lambda check_nan=True, on_anomaly="raise", max_skips=0: ...,
    "set_detect_anomaly": lambda mode, check_nan=True, on_anomaly="raise", max_skips=0: ...,
    "flush": lambda: ...,
    "ignore": lambda: ...,
    "predicate": lambda source, /, **defaults: ...,
    "predicate.__call__": lambda self, *tensors, message="", on_fail="raise", **keywords: ...,
    "replay": lambda function: ...,
    "report_of": lambda exception: ...,
    "step": lambda model=None, index=None, batch=None: ...,
    "trace_of": lambda tensor_or_node: ...,
    "Report.from_dict": lambda data: ...,
    "Report.to_dict": lambda self: ...,
    "debug.print": lambda x: ...,
    "debug.callback": lambda fn, *args: ...,
    "export.add_checks": lambda program: ...,
    "load_ipython_extension": lambda shell: ...,
    "unload_ipython_extension": lambda shell: ...,
}
ERRORS = {
    "AnomalyError": RuntimeError,
    "CheckError": AssertionError,
    "AnomalyWarning": RuntimeWarning,
}
CODES = [
    *("dead-loss-term", "revived-loss", "cut-weight", "cut-by-checkpoint"),
    *("unregistered-parameter", "stale-optimizer", "cleared-early", "never-cleared", "flat-op"),
    *("lost-to-rounding", "zero-rate", "broadcast", "squashed-twice", "ddp-bypassed"),
    "escaped-nan",
]
RANGE = "SymInt value, int? low, int? high, str subject, str message, str site"
OPS = {
    "check": "Tensor condition, str message, int on_fail, str site",
    "check_finite": "Tensor tensor, str site",
    "predicate": "Tensor[] tensors, str definition, str names, SymInt[] integers, float[] reals, "
    "str message, int on_fail, str site",
    "callback": "str key, Tensor[] tensors, SymInt[] integers, float[] reals, str site",
    "check_range": RANGE,
    "check_range_in_subgraph": RANGE,
}


def parameters_of(function):
    parameters = inspect.signature(function).parameters.values()
    return [(each.name, each.kind, each.default) for each in parameters]


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_function_takes_what_it_took_and_demands_nothing_more(name):
    released = parameters_of(SIGNATURES[name])
    now = parameters_of(functools.reduce(getattr, name.split("."), torchblame))
    assert now[: len(released)] == released
    assert all(default is not inspect.Parameter.empty for _, _, default in now[len(released) :])


def test_a_star_import_gives_the_released_names():
    names = {name.partition(".")[0] for name in SIGNATURES if "ipython" not in name}
    assert names | ERRORS.keys() <= set(torchblame.__all__)


@pytest.mark.parametrize("name", ["detect_anomaly", "set_detect_anomaly"])
def test_the_options_of_scanning_and_findings_follow_the_first_ones(name):
    released = parameters_of(lambda scan="auto", on_finding="log", ignore=(): ...)
    first = len(parameters_of(SIGNATURES[name]))
    assert parameters_of(getattr(torchblame, name))[first : first + 3] == released


@pytest.mark.parametrize(
    "options",
    [
        {"max_skips": "auto"},
        *({"scan": each} for each in ("auto", "every_op", "at_backward")),
        *({"on_finding": each} for each in ("log", "raise", "off", print)),
        {"ignore": CODES},
    ],
)
def test_the_released_values_of_options_are_taken(options):
    with pytest.raises(torchblame.AnomalyError), torchblame.detect_anomaly(**options):
        torch.zeros((), requires_grad=True).log().backward()


@pytest.mark.parametrize("name", ERRORS)
def test_an_error_keeps_its_base_and_the_name_that_pickles_hold(name):
    error = getattr(torchblame, name)
    assert issubclass(error, ERRORS[name])
    assert (error.__module__, error.__qualname__) == ("torchblame", name)


@pytest.mark.parametrize(
    ("module", "base"),
    [("huggingface", "transformers.TrainerCallback"), ("lightning", "lightning.Callback")],
)
def test_a_trainers_callback_needs_no_argument(module, base):
    package, _, name = base.partition(".")
    expected = getattr(importlib.import_module(package), name)
    assert isinstance(importlib.import_module(f"torchblame.{module}").StepCallback(), expected)


@pytest.mark.parametrize("name", OPS)
def test_the_ops_in_saved_programs_keep_their_schemas(name):
    schema = getattr(torch.ops.torchblame, name).default._schema
    assert str(schema) == f"torchblame::{name}({OPS[name]}) -> ()"


def test_the_line_in_a_saved_program_is_still_read():
    site = '{"blame": {"file": "/project/model.py", "line": 7, "module": "gate", "stack": []}}'
    for fail in (
        lambda: torch.ops.torchblame.check(torch.tensor(False), "positive", 0, site),
        lambda: torch.ops.torchblame.check_range(9, 0, 4, "the value", "", site),
    ):
        with pytest.raises(torchblame.CheckError) as caught:
            fail()
        blame = torchblame.report_of(caught.value).to_dict()["blame"]
        assert (blame["file"], blame["line"], blame["module"]) == ("/project/model.py", 7, "gate")


@pytest.mark.parametrize(
    "flags",
    [
        "--report out.json --on-anomaly raise --max-skips 3 --native-frames --format text hello.py",
        "--on-anomaly warn --no-check-nan -m hello",
        "--format lint -- hello.py",
        "--max-skips auto --scan auto --on-finding log --ignore broadcast hello.py",
        "--scan every_op --on-finding raise --ignore flat-op,zero-rate --ignore broadcast hello.py",
        "--scan at_backward --on-finding off hello.py",
    ],
)
def test_the_released_flags_are_taken(tmp_path, flags):
    write_script(tmp_path, "print('hello')", "hello.py")
    done = python("-m", "torchblame", *flags.split(), cwd=tmp_path)
    assert (done.returncode, done.stdout + done.stderr) == (0, "hello\n")


@pytest.mark.parametrize(
    ("comment", "options", "status"),
    [
        ("", "", 1),
        ("", "--ignore broadcast", 0),
        ("# torchblame: ignore", "", 0),
        ("# torchblame: ignore[broadcast, flat-op]", "", 0),
    ],
)
def test_the_released_variables_and_comments_are_obeyed(tmp_path, comment, options, status):
    script = write_script(tmp_path, f"""
        import torch
        errors = torch.nn.Linear(2, 1)(torch.ones(4, 2)) - torch.ones(4)  {comment}
        errors.square().mean().backward()
    """)  # fmt: skip
    variables = {"TORCHBLAME": "1", "TORCHBLAME_OPTIONS": f"--on-finding raise {options}"}
    done = python(script, env=variables)
    assert (done.returncode, "[broadcast]" in done.stderr) == (status, status == 1)
