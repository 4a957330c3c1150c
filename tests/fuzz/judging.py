"""Says what is wrong with a watched run, given the program and its unwatched run."""

import itertools

from fuzz.programs import LARGE, NON_FINITE, STORY, WILD
from fuzz.results import EVERY_OP

MEMORY_FACTOR, MEMORY_ALLOWANCE_MEGABYTES = 1.05, 30


def failures_of(program, unwatched, watched, mode, bounds_memory=True):
    if watched.death:
        return [watched.death]
    failures = [f"an error was swallowed: {line}" for line in watched.own_errors]
    failures += [f"the record is stale: {each}" for each in watched.stale_facts]
    failures += differences(unwatched, watched)
    failures += false_facts(program, unwatched, watched)
    if bounds_memory and program.sort == LARGE:
        failures += excess_of_memory(unwatched, watched)
    if not unwatched.error:
        failures += wrong_alarms(program, unwatched, watched, mode)
        if program.sort != WILD:
            failures += wrong_findings(program, unwatched, watched)
    return failures


def differences(unwatched, watched):
    if unwatched.error != watched.error:
        yield f"the exception differs: {unwatched.error!r} unwatched, {watched.error!r} watched"
    if unwatched.warnings != watched.warnings:
        yield f"the warnings differ: {unwatched.warnings} unwatched, {watched.warnings} watched"
    for place, (theirs, ours) in enumerate(itertools.zip_longest(unwatched.notes, watched.notes)):
        if theirs != ours:
            yield f"the bits differ: first in note {place} ({(theirs or ours)[0]})"
            break


def false_facts(program, unwatched, watched):
    yield from (
        f"false fact: {text!r} ({rule})"
        for rule, text, is_true in watched.claims
        if is_true is False
    )
    if program.sort == STORY and unwatched.error and not watched.claims:
        yield f"missed facts: the report of {unwatched.error!r} has none"


def excess_of_memory(unwatched, watched):
    bound = MEMORY_FACTOR * unwatched.peak_megabytes + MEMORY_ALLOWANCE_MEGABYTES
    if watched.peak_megabytes > bound:
        yield (
            f"too much memory: the peak is {watched.peak_megabytes:.0f} MB, against "
            f"{unwatched.peak_megabytes:.0f} MB unwatched and a bound of {bound:.0f} MB"
        )


def has_recovered(unwatched):
    return unwatched.has_skipped and not unwatched.harmed & {"weight", "state"}


def is_alarm_due(program, unwatched):
    """The answer is None where the manual allows both."""
    harmed = unwatched.harmed
    if not harmed:
        return False
    if harmed == {"state"}:
        return None  # An Inf in a buffer is no harm, and an optimizer's state is not always read.
    if "returned" in harmed and program.max_skips == 0:
        return True  # A bad result of `grad` is harm before the program can test its loss.
    if has_recovered(unwatched):
        is_overflow = program.has_scaler and "loss" not in harmed
        return program.max_skips == 0 and not is_overflow
    return True


def has_bad_line(program):
    return program.sort in (NON_FINITE, STORY) and program.planted_line is not None


def wrong_alarms(program, unwatched, watched, mode):
    is_due = is_alarm_due(program, unwatched)
    if not watched.alarms:
        if is_due:
            yield f"missed alarm: these were not finite: {', '.join(sorted(unwatched.harmed))}"
        elif unwatched.harmed and has_recovered(unwatched) and not watched.logged:
            yield "missed log: a bad step was skipped, and no report was logged"
        return
    alarm = watched.alarms[0]
    must_be_right = (alarm.is_certain or mode == EVERY_OP) and not alarm.why_not_inside
    if is_due is False:
        kind = "false stop" if unwatched.has_skipped else "false alarm"
        yield f"{kind}: {alarm.message}"
    elif has_bad_line(program) and must_be_right and alarm.line != program.planted_line:
        yield f"wrong blame: line {alarm.line} for {program.planted_line}: {alarm.message}"


def wrong_findings(program, unwatched, watched):
    expected = [(program.finding, program.planted_line)] if program.finding else []
    # A planted NaN may truly leave torch untested, through a logged number.
    allowed = [("escaped-nan", program.planted_line)] if program.sort == NON_FINITE else []
    for finding in watched.findings:
        if (finding.code, finding.line) in expected:
            expected.clear()
        elif (finding.code, finding.line) not in allowed:
            yield f"false finding: {finding.code} at line {finding.line}: {finding.message}"
    for code, line in expected:
        # The manual says that a trip through Python's numbers is not followed into compiled code.
        if program.is_compiled and ".item()" in program.source.splitlines()[line - 1]:
            continue
        yield f"missed finding: {code} at line {line}"


def outcomes_of(program, unwatched, watched, mode):
    """Names what a run has shown, so that a tally tells whether the checks had work to do."""
    if watched.alarms and not program.finding:
        alarm = watched.alarms[0]
        if alarm.why_not_inside:
            yield f"{mode}: alarm, no line inside compiled code: {alarm.why_not_inside}"
        elif alarm.line == program.planted_line:
            yield f"{mode}: alarm, " + ("certain" if alarm.is_certain else "first candidate")
        elif program.planted_line in alarm.related_lines:
            yield f"{mode}: alarm, later candidate"
        else:
            yield f"{mode}: alarm, planted line not listed"
    elif unwatched.harmed and watched.logged:
        yield f"{mode}: bad step only logged"
    if mode == EVERY_OP:
        for finding in watched.findings:
            yield f"{program.sort} with {finding.code}"


def fate_of(unwatched):
    if unwatched.death or unwatched.error:
        return "raises"
    if has_recovered(unwatched):
        return "skips a step"
    return "is harmed" if unwatched.harmed else "stays finite"
