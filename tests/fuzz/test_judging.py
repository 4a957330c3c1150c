"""Each check of the fuzzer must be able to fail, and a seed must always give the same program."""

import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from fuzz import faults, loops, stories
from fuzz.judging import failures_of
from fuzz.programs import (
    HEALTHY,
    LARGE,
    NON_FINITE,
    SILENT,
    STORY,
    WILD,
    Program,
    plan_of,
    program_of,
)
from fuzz.results import AT_BACKWARD, EVERY_OP, Blame, Result
from fuzz.workers import death_of, tasks_of

PLANTED, INNOCENT = 7, 9
FINE = Result(notes=[("loss", "a"), ("generator", "b")], peak_megabytes=200)
SPOILED = replace(FINE, harmed={"loss", "gradient", "weight"})
SKIPPED = replace(FINE, harmed={"loss", "gradient"}, notes=[("skip", "c")])
OVERFLOWED = replace(SKIPPED, harmed={"gradient"})

HEALTHY_PROGRAM = Program(0, HEALTHY, "")
WILD_PROGRAM = Program(0, WILD, "")
LARGE_PROGRAM = Program(0, LARGE, "")
BAD_PROGRAM = Program(0, NON_FINITE, "", PLANTED)
FORGIVEN_PROGRAM = replace(BAD_PROGRAM, max_skips="auto")
SCALED_PROGRAM = replace(HEALTHY_PROGRAM, has_scaler=True)
SILENT_PROGRAM = Program(0, SILENT, "", PLANTED, "flat-op")

FLAT_OP = Blame(PLANTED, code="flat-op")
CANDIDATE = Blame(INNOCENT, is_certain=False)


def kinds_of(program, unwatched, mode=EVERY_OP, bounds_memory=True, **changes):
    watched = replace(unwatched, **changes)
    failures = failures_of(program, unwatched, watched, mode, bounds_memory)
    return [failure.split(":")[0] for failure in failures]


@pytest.mark.parametrize("program", [HEALTHY_PROGRAM, WILD_PROGRAM, LARGE_PROGRAM])
@pytest.mark.parametrize(
    ("changes", "kind"),
    [
        ({"death": "the process died"}, "the process died"),
        ({"own_errors": ["in a hook"]}, "an error was swallowed"),
        ({"error": "KeyError"}, "the exception differs"),
        ({"warnings": ["new"]}, "the warnings differ"),
        ({"notes": [("loss", "a"), ("generator", "other")]}, "the bits differ"),
        ({"notes": FINE.notes[:1]}, "the bits differ"),
        ({"notes": FINE.notes * 2}, "the bits differ"),
        ({"alarms": [Blame(INNOCENT)]}, "false alarm"),
        ({"claims": [("intact", "The weights are intact", False)]}, "false fact"),
    ],
)
def test_any_harm_to_a_finite_program_fails(program, changes, kind):
    assert kinds_of(program, FINE) == []
    assert kinds_of(program, FINE, **changes) == [kind]


def test_a_program_that_raises_is_still_compared():
    raised = replace(FINE, error="KeyError")
    assert kinds_of(SILENT_PROGRAM, raised) == []
    assert kinds_of(SILENT_PROGRAM, raised, error=None) == ["the exception differs"]
    assert kinds_of(SILENT_PROGRAM, raised, notes=[]) == ["the bits differ"]


def test_memory_is_bounded():
    assert kinds_of(LARGE_PROGRAM, FINE, peak_megabytes=239) == []
    assert kinds_of(LARGE_PROGRAM, FINE, peak_megabytes=241) == ["too much memory"]
    assert kinds_of(LARGE_PROGRAM, FINE, bounds_memory=False, peak_megabytes=900) == []


@pytest.mark.parametrize(
    ("program", "unwatched", "changes", "kinds"),
    [
        (BAD_PROGRAM, SPOILED, {"alarms": [Blame(PLANTED)]}, []),
        (BAD_PROGRAM, SPOILED, {}, ["missed alarm"]),
        (BAD_PROGRAM, SPOILED, {"alarms": [Blame(INNOCENT)]}, ["wrong blame"]),
        (BAD_PROGRAM, SPOILED, {"alarms": [CANDIDATE]}, ["wrong blame"]),
        (BAD_PROGRAM, SPOILED, {"mode": AT_BACKWARD, "alarms": [CANDIDATE]}, []),
        (BAD_PROGRAM, SPOILED, {"mode": AT_BACKWARD, "alarms": [Blame(INNOCENT)]}, ["wrong blame"]),
        (BAD_PROGRAM, FINE, {"alarms": [Blame(PLANTED)]}, ["false alarm"]),
        (BAD_PROGRAM, SKIPPED, {"logged": ["a report"]}, ["missed alarm"]),
        (FORGIVEN_PROGRAM, SPOILED, {"logged": ["a report"]}, ["missed alarm"]),
        (FORGIVEN_PROGRAM, SKIPPED, {"logged": ["a report"]}, []),
        (FORGIVEN_PROGRAM, SKIPPED, {}, ["missed log"]),
        (FORGIVEN_PROGRAM, SKIPPED, {"alarms": [Blame(PLANTED)]}, ["false stop"]),
        (SCALED_PROGRAM, OVERFLOWED, {"logged": ["a report"]}, []),
        (SCALED_PROGRAM, OVERFLOWED, {"alarms": [Blame(INNOCENT)]}, ["false stop"]),
        (SCALED_PROGRAM, SKIPPED, {"logged": ["a report"]}, ["missed alarm"]),
    ],
)
def test_alarms_are_judged(program, unwatched, changes, kinds):
    assert kinds_of(program, unwatched, **changes) == kinds


@pytest.mark.parametrize(
    ("program", "findings", "kinds"),
    [
        (HEALTHY_PROGRAM, [FLAT_OP], ["false finding"]),
        (BAD_PROGRAM, [FLAT_OP], ["false finding"]),
        (BAD_PROGRAM, [Blame(PLANTED, code="escaped-nan")], []),
        (BAD_PROGRAM, [Blame(INNOCENT, code="escaped-nan")], ["false finding"]),
        (WILD_PROGRAM, [FLAT_OP], []),
        (SILENT_PROGRAM, [FLAT_OP], []),
        (SILENT_PROGRAM, [], ["missed finding"]),
        (SILENT_PROGRAM, [FLAT_OP, FLAT_OP], ["false finding"]),
        (SILENT_PROGRAM, [replace(FLAT_OP, line=INNOCENT)], ["false finding", "missed finding"]),
        (SILENT_PROGRAM, [replace(FLAT_OP, code="broadcast")], ["false finding", "missed finding"]),
    ],
)
def test_findings_are_judged(program, findings, kinds):
    assert kinds_of(program, FINE, findings=findings) == kinds


def test_a_death_has_its_cause_and_the_tail_of_stderr():
    death = death_of(signal.SIGSEGV, "first\n" + "noise\n" * 500 + "last\n")
    assert "SIGSEGV" in death and death.endswith("last") and "first" not in death
    assert "hung" in death_of(signal.SIGALRM, "")
    assert "status 3" in death_of(3 << 8, "")


def test_a_large_program_has_its_processes_to_itself():
    tasks = tasks_of([HEALTHY_PROGRAM, LARGE_PROGRAM, WILD_PROGRAM])
    assert [task.programs for task in tasks if LARGE_PROGRAM in task.programs] == [
        [LARGE_PROGRAM]
    ] * 3


def test_a_seed_always_gives_the_same_program():
    script = "from fuzz.programs import program_of; print([program_of(n) for n in range(100)])"
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])}
    expected = f"{[program_of(seed) for seed in range(100)]}\n"
    for hash_seed in "12":
        environment["PYTHONHASHSEED"] = hash_seed
        output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
        assert output == expected


def test_each_program_compiles_and_has_its_plant():
    for program in map(program_of, range(300)):
        compile(program.source, "program.py", "exec")
        if program.sort not in (WILD, STORY):
            assert program.source.count(faults.MARK) == (program.sort in (NON_FINITE, SILENT))


def test_the_seeds_reach_the_whole_catalogue():
    plans = [plan_of(seed) for seed in range(1500)]
    assert {plan.fault for plan in plans if plan.sort == SILENT} == set(faults.SILENT)
    assert {plan.source for plan in plans} == set(loops.SOURCES)
    assert {plan.passes for plan in plans} == set(loops.PASSES)
    assert {plan.guard for plan in plans} == set(loops.GUARDS)
    told = [stories.story_of(seed) for seed in range(2, 1500, 5)]
    assert {story.fault for story in told} == set(stories.FAULTS)
    assert {story.update for story in told} == set(stories.UPDATES)
