"""Checks each figure and each claim in the words of a report against the `Truth` of its run.

A figure that no rule here knows fails too, so a report cannot gain one that is never checked.
"""

import math
import re

import numpy

from fuzz.text import LIMIT, ORIGIN
from fuzz.truth import is_finite, values_of

NUMBER = r"(?:NaN|[+-]inf|-?\d+(?:\.\d+)?(?:e[+-]\d+)?)"
KINDS = r"(?:NaN|[+-]inf)(?:(?:, | and )(?:NaN|[+-]inf))*"
NAME = r"[\w.]*\w"
TENSOR = r"(?P<dtype>\w+)\[(?P<shape>[\d, ]*)\] (?:cpu|cuda:0)"
SIZE = r"[\d.]+ (?:bytes?|[KMGTP]iB)"
OF_A_CARD = "reserved by torch's|free, of|(?:in this process, )?outside "
UNITS = {"byte": 1, "bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "PiB": 2**50}
KIND_TESTS = {"NaN": numpy.isnan, "+inf": numpy.isposinf, "-inf": numpy.isneginf}

# These have digits that are part of a name or of a fixed phrase.
NO_FIGURES = re.compile(
    r"\b(b?float|u?int)\d+|\w+Backward\d*|0 / 0|\(rank 0\)|cuda:0|"
    r"\S+\.py:\d+|acos of \S+|[a-z]\d[a-z]?\b"
)
CLAIMS = re.compile(r"\d|intact|damaged|usable|sudden|finite|diverging")

RULES = []


def rule(pattern):
    def register(check):
        RULES.append((re.compile(pattern), check))
        return check

    return register


def is_near(text, value, tolerance=1e-3):
    """Reports round to four digits."""
    return math.isclose(float(text), value, rel_tol=tolerance) or str(float(text)) == str(value)


def integers(text):
    return [int(each) for each in re.findall(r"\d+", text or "")]


def having(values, kinds):
    tests = [KIND_TESTS[kind](values) for kind in re.findall(r"NaN|[+-]inf", kinds)]
    return numpy.logical_or.reduce(tests)


def has_each(values, kinds):
    return all(having(values, kind).any() for kind in re.findall(r"NaN|[+-]inf", kinds))


def rows_with(bad):
    return numpy.flatnonzero(bad.reshape(len(bad), -1).any(1)).tolist() if bad.ndim else []


def count_bad(named):
    return sum(not is_finite(each) for each in named.values())


class Case:
    """One report, the truth at its delivery, and what its sentences have been matched to."""

    def __init__(self, data, truth, source):
        self.data, self.truth, self.lines = data, truth, source.splitlines()
        self.weights, self.gradients = truth.weights(), truth.gradients()
        self.births = [each for each in truth.sightings if not is_finite(each.values)]
        self.is_birth_matched = False
        self.place = data["blame"]

    def is_marked(self, mark):
        line = self.place["line"]
        return line is not None and line <= len(self.lines) and mark in self.lines[line - 1]

    def may_be_hidden(self):
        """A program shows what its own lines make, and not the steps inside torch's."""
        return self.truth.rate is not None and self.data["blame"]["phase"] != "forward"

    def counts_weights(self, total):
        """A report may leave out the weights that the loss does not depend on."""
        return len(self.gradients) <= int(total) <= len(self.weights)


@rule(rf"^the loss (?:is|was) (?P<kinds>{KINDS})")
def bad_loss(case, kinds):
    losses = [each for history in case.truth.losses.values() for each in history]
    return has_each(numpy.array(losses), kinds)


@rule(rf"^the (?P<what>gradient of|parameter) (?P<name>{NAME}) is (?P<kinds>{KINDS})")
def bad_tensor(case, what, name, kinds):
    tensors = case.weights if what == "parameter" else case.gradients
    return name in tensors and has_each(tensors[name], kinds)


@rule(rf"a (?P<kinds>{KINDS}) that arrived in parameter (?P<name>{NAME})")
def loaded_weight(case, kinds, name):
    return any(each.name == name and has_each(each.values, kinds) for each in case.births)


def fits_rows(text, bad):
    rows = rows_with(bad)
    if not text:
        return True
    if "every row" in text:
        return len(rows) == len(bad)
    if "column" in text or "last dimension" in text:
        return set(numpy.nonzero(bad)[-1].tolist()) == set(integers(text))
    listed, _, more = text.partition(" and ")
    first = integers(listed)
    return first == rows[: len(first)] and len(rows) == len(first) + sum(integers(more))


@rule(
    r"(?P<count>\d+) of (?P<total>\d+) values (?:became|came out as|arrived as) "
    rf"(?P<kinds>{KINDS})(?P<rows>, (?:all|in) .*)?"
)
def bad_values(case, count, total, kinds, rows):
    def fits(values):
        bad = having(values, kinds)
        return (bad.sum(), bad.size) == (int(count), int(total)) and fits_rows(rows, bad)

    matched = [each for each in case.births if fits(each.values)]
    case.births, case.is_birth_matched = matched or case.births, bool(matched)
    return bool(matched) or (None if case.may_be_hidden() else False)


def fits_census(text, values):
    counted = {kind: int(count) for count, kind in re.findall(r"(\d+) (NaN|[+-]inf)", text)}
    if not text or text.startswith(", overwritten"):
        return True
    if any(test(values).sum() != counted.get(kind, 0) for kind, test in KIND_TESTS.items()):
        return False
    finite = values[numpy.isfinite(values)]
    ends = re.findall(NUMBER, re.sub(r"\d+ (NaN|[+-]inf)", "", text))
    if not finite.size:
        return not ends
    return bool(ends) and is_near(ends[0], finite.min()) and is_near(ends[-1], finite.max())


def fits_witness(case, witness, values):
    results = [each.values for each in case.births if each.values.shape == values.shape]
    if results and case.is_birth_matched and "linear" not in case.data["message"]:
        return any(
            is_near(witness, each) for bad in results for each in values[~numpy.isfinite(bad)]
        )
    return any(is_near(witness, each) for each in values.flat)


@rule(
    rf"^(?P<title>[^:]+): {TENSOR}(?P<census>[^;]*)"
    rf"(?:; (?P<witness>{NUMBER}) at the first bad value)?$"
)
def operand(case, title, dtype, shape, census, witness):
    named = re.search(rf"parameter ({NAME})", title)

    def fits(sighting):
        values = sighting.values.T if "transposed" in title else sighting.values
        values = 2 * values if "twice the root" in title else values
        return (
            (not named or sighting.name == named[1])
            and (values.dtype.name, list(values.shape)) == (dtype, integers(shape))
            and fits_census(census, values)
            and (not witness or fits_witness(case, witness, values))
        )

    if "after log_softmax" in title:
        return None
    return any(map(fits, case.truth.sightings)) or (None if case.may_be_hidden() else False)


@rule(rf"^[a-z ]+: (?P<value>{NUMBER})$")
def number_operand(case, value):
    numbers = [each.values for each in case.truth.sightings if each.values.ndim == 0]
    return any(is_near(value, each) for each in numbers) or (
        None if case.may_be_hidden() else False
    )


@rule(
    r"(?P<verb>Born|Raised) (?P<when>in|after) backward call (?P<call>\d+)"
    r"(?:, with (?P<steps>\d+) optimizer steps? done)?"
)
def moment(case, verb, when, call, steps):
    moments = [each.moment for each in case.births] if verb == "Born" else [case.truth.now()]
    return any(
        (each.is_in_backward, each.backward_calls) == (when == "in", int(call))
        and (steps is None or each.updates == int(steps))
        for each in moments
    ) or (None if case.may_be_hidden() else False)


@rule(r"The weights are intact")
def intact(case):
    return all(is_finite(each) and numpy.abs(each).max() <= 1e6 for each in case.weights.values())


@rule(rf"The weights are finite, but as large as (?P<size>{NUMBER})")
def large(case, size):
    largest = max(numpy.abs(each).max() for each in case.weights.values())
    return count_bad(case.weights) == 0 and is_near(size, largest)


@rule(
    r"The weights are damaged: (?P<count>\d+) of (?P<total>\d+) tensors, "
    rf"(?:namely|among them) (?:parameter (?P<name>{NAME})|one with no name)"
)
def damaged_weights(case, count, total, name):
    is_named_right = name is None or not is_finite(case.weights.get(name, 0))
    return int(count) == count_bad(case.weights) and case.counts_weights(total) and is_named_right


@rule(r"No weight is NaN, but (?P<count>\d+) of (?P<total>\d+) tensors holds? an Inf")
def infinite_weights(case, count, total):
    has_nan = any(numpy.isnan(each).any() for each in case.weights.values())
    return not has_nan and int(count) == count_bad(case.weights) and case.counts_weights(total)


@rule(r"The (?P<what>weights are|optimizer's state is) damaged, in (?P<count>\d+) tensors?")
def lasting_damage(case, what, count):
    if what == "weights are":
        return int(count) == count_bad(case.weights)
    return int(count) == sum(not is_finite(values_of(t)) for t in case.truth.optimizer_state())


@rule(r"This weight is damaged")
def first_damage(case):
    return count_bad(case.weights) > 0


@rule(r"(?:(?P<count>\d+) of (?P<total>\d+)|The) gradients? (?:is|are) not usable")
def bad_gradients(case, count, total):
    inputs = {id(each): values_of(each.grad) for each in case.truth.inputs if each.grad is not None}
    if count is None:
        return count_bad(case.gradients | inputs) > 0
    # A report may leave out the gradients that this backward call has not written.
    return int(count) == count_bad(case.gradients) and int(total) <= len(case.gradients)


@rule(rf"^(?P<sudden>sudden: )?it was (?P<loss>{NUMBER}) one step earlier")
def previous_loss(case, sudden, loss):
    return any(
        is_near(loss, history[-2]) and not (sudden and abs(history[-2]) > 100 * max(history[0], 1))
        for history in histories_of(case)
    )


@rule(rf"^(?:the latest is|(?P<steps>\d+) steps earlier it was) (?P<loss>{NUMBER})")
def earlier_loss(case, steps, loss):
    return any(is_near(loss, history[-1 - int(steps or 0)]) for history in histories_of(case))


@rule(rf"^(?:rose|fell) from (?P<old>{NUMBER}) to (?P<new>{NUMBER}) in (?P<steps>\d+) steps?")
def rising_loss(case, old, new, steps):
    finite = ([each for each in history if math.isfinite(each)] for history in histories_of(case))
    return any(is_near(new, run[-1]) and is_near(old, run[-1 - int(steps)]) for run in finite)


def histories_of(case):
    """The losses of a line as far as the report has them, if its own list is right."""
    stored = case.data["losses"]
    prefixes = (history[: len(stored)] for history in case.truth.losses.values())
    return [
        each for each in prefixes if len(each) == len(stored) and all(map(is_near, stored, each))
    ]


@rule(
    rf"largest spike was a loss of (?P<loss>{NUMBER}) where (?P<usual>{NUMBER}) was usual, "
    r"in backward call (?P<call>\d+)(?:, on dataset ind(?:ex|ices) [\d, ]*\d(?: and \d+ more)?)?"
)
def spike(case, loss, usual, call):
    if (losses := case.truth.losses_until.get(int(call))) is None:
        return None
    sizes = sorted(abs(each) for each in losses[:-1] if math.isfinite(each))
    return is_near(loss, losses[-1]) and is_near(usual, sizes[len(sizes) // 2])


@rule(
    r"The run is diverging: (?:(?P<count>\d+) of (?P<total>\d+) weights have grown"
    r"(?: since backward call (?P<call>\d+))?\. (?:The|Among the) first was )?"
    rf"parameter (?P<name>{NAME})(?:,| has grown) from about (?P<old>{NUMBER}) to (?P<new>{NUMBER})"
    r"(?: since backward call (?P<own_call>\d+))?"
)
def growth(case, count, total, call, name, old, new, own_call):
    now = {key: numpy.abs(each).max() for key, each in case.weights.items()}
    history = {key: [each[key] for each in [*case.truth.sizes, now]] for key in now}
    grown = sum(numpy.nanmax(each) > 2 * numpy.nanmin(each) for each in history.values())
    since = call or own_call
    earlier = [history[name][int(since) - 1]] if since else history[name]
    latest = [each for each in history[name] if math.isfinite(each)][-1]
    return (
        int(count or 1) <= grown
        and (total is None or case.counts_weights(total))
        and any(is_near(old, each, 0.5) for each in earlier)
        and is_near(new, latest)
    )


@rule(
    r"(?P<lead>From the data at|The batch held|If rows are samples, that is) "
    r"dataset ind(?:ex|ices) (?P<listed>[\d, ]*\d)(?: and (?P<more>\d+) more)?"
)
def samples(case, lead, listed, more):
    listed, truth = integers(listed), case.truth
    if lead == "From the data at":
        return set(listed) <= set(truth.bad_samples)
    for sighting in case.births or [truth.sightings[-1]]:
        batch, bad = sighting.batch, ~numpy.isfinite(sighting.values)
        has_rows = bad.shape[:1] == (len(batch),)
        if lead == "The batch held":
            culprits = set(truth.bad_samples) & set(batch)
            is_right = (
                culprits <= set(listed) <= set(batch) if has_rows else set(listed) <= set(batch)
            )
            is_right &= len(listed) + int(more or 0) == len(batch)
        elif case.births:
            is_right = has_rows and listed == [batch[row] for row in rows_with(bad)]
        else:
            is_right = set(listed) <= set(batch)
        if is_right:
            return True
    return None if case.may_be_hidden() or not truth.batch else False


@rule(
    r"\w+\[(?P<position>[\d, ]+)\] is (?P<value>-?\d+), but the \w+ has (?P<size>\d+) "
    r"(?:classes|rows) \(valid: 0 \.\. (?P<last>\d+)\)"
)
def bad_index(case, position, value, size, last):
    place = tuple(integers(position))
    seen = [each.values for each in case.truth.sightings if each.batch == case.truth.batch]
    indices = [each for each in seen if each.dtype == numpy.int64 and each.ndim == len(place)]
    is_there = any(each[place] == int(value) for each in indices)
    is_a_layers = any(len(each) == int(size) for each in case.weights.values())
    return is_there and is_a_layers and int(last) + 1 == int(size) <= int(value)


@rule(r"the number of (?:classes|rows), (?P<size>\d+), comes from here")
def limit(case, size):
    return case.is_marked(LIMIT) and f" has {size} " in case.data["blame"]["label"]


@rule(r"^(?P<claim>the .* (?:comes? from(?: .*)?|last written to) here.*|.* promoted .* here.*)$")
def origin(case, claim):
    """Of two operands that disagree, the weight has its dtype from its own layer's line."""
    return case.is_marked(ORIGIN) or bool(re.search(r"float32 of \S*weight", claim))


@rule(r"there are (?P<count>\d+) candidates")
def candidates(case, count):
    listed = {each["line"] for each in case.data["related"] if "candidate" in each["label"]}
    unlisted = re.findall(r"(\d+) of the candidates are not listed", " ".join(case.data["notes"]))
    return int(count) == 1 + len(listed) + sum(map(int, unlisted))


@rule(r"\d+ of the candidates are not listed")
def unlisted_candidates(case):
    return " candidates" in case.data["message"]


def is_size(text, size):
    number, unit = text.split()
    return math.isclose(float(number) * UNITS[unit], size, rel_tol=0.006)


@rule(rf"^ *(?P<size>{SIZE})  (?P<part>parameters|gradients|optimizer state)$")
def memory_of_model(case, size, part):
    if part == "optimizer state":
        # The counts of steps stay on the CPU.
        device = next(iter(case.truth.parameters().values())).device
        states = [each for each in case.truth.optimizer_state() if each.device == device]
        return is_size(size, sum(values_of(each).nbytes for each in states))
    tensors = case.weights if part == "parameters" else case.gradients
    return is_size(size, sum(each.nbytes for each in tensors.values()))


@rule(rf"^ *(?P<size>{SIZE})  (?P<name>kept\S*) holds (?P<count>\d+) tensors$")
def memory_of_holder(case, size, name, count):
    sizes = case.truth.holders.get(name, [])
    return int(count) == len(sizes) and is_size(size, sum(sizes))


@rule(rf"(?:one result would take|the request for) (?P<size>{SIZE})")
def request(case, size):
    return is_size(size, 2**52)


@rule(
    rf"^ *{SIZE}  (?:not accounted for|smaller holders|activations|{OF_A_CARD}|"
    r"\S+(?: \(in \w+\))? holds).*"
)
def other_memory(case):
    return None


@rule(r"^(?:inputs|parameters) of \w+: (?P<tensors>.*)")
def module_call(case, tensors):
    seen = [*(each.values for each in case.truth.sightings), *case.weights.values()]
    forms = {(each.dtype.name, each.shape) for each in seen}
    listed = re.findall(TENSOR, tensors)
    return all((dtype, tuple(integers(shape))) in forms for dtype, shape in listed)


@rule(r"^  (?P<name>\S+): (?P<kind>\w+), \S+$")
def module(case, name, kind):
    named = {key: each for net in case.truth.modules for key, each in net.named_modules()}
    return type(named.get("" if name == "(root)" else name)).__name__ == kind


def texts_of(data):
    """Each text of a report, with the place that it is about."""
    blame = data["blame"]
    own = [data["message"], blame["label"], *data["facts"], data.get("trend"), *data["notes"]]
    yield from ((text, blame) for text in own if text)
    yield from ((each["label"], each) for each in data["related"])


def judge(data, truth, source):
    """Yields each claim's rule, its text, and whether it is true, or None if that is unknown."""
    case = Case(data, truth, source)
    for text, case.place in texts_of(data):
        for pattern, check in RULES:
            if found := pattern.search(text):
                verdict = check(case, **found.groupdict())
                yield check.__name__, found[0], None if verdict is None else bool(verdict)
                text = text.replace(found[0], "")
        if CLAIMS.search(NO_FIGURES.sub("", text)) and "The run goes on" not in text:
            yield "a claim that no rule knows", text, False
    for text in data["help"]:
        if found := re.search(rf"lower the learning rate from (?P<rate>{NUMBER})", text):
            rates = [group["lr"] for each in truth.optimizers for group in each.param_groups]
            rates = rates if truth.rate is None else [truth.rate]
            yield "learning_rate", found[0], any(is_near(found["rate"], each) for each in rates)
