"""Makes one standalone training program from a seed."""

import random
import re
from dataclasses import dataclass, field, replace

from fuzz import faults, lines, loops, stories
from fuzz.faults import MARK, SilentFault
from fuzz.text import block, joined

HEALTHY, NON_FINITE, SILENT, WILD, LARGE = "healthy", "non-finite", "silent", "wild", "large"
SHARES = {HEALTHY: 28, NON_FINITE: 34, SILENT: 18, WILD: 20}
STORY = "story"
SEEDS_PER_LARGE = 30
SEEDS_PER_STORY = 5
NO_FAULT = SilentFault("", 0)
COMPILED = '@torch.compile(backend="aot_eager")\n'


@dataclass(frozen=True)
class Program:
    seed: int
    sort: str
    source: str
    planted_line: int | None = None
    finding: str | None = None  # This is the code of the planted silent fault.
    max_skips: int | str = 0
    has_scaler: bool = False
    traits: tuple[str, ...] = ()
    is_compiled: bool = False


@dataclass
class Plan:
    """All that has been drawn for a program. Its text follows from this alone."""

    seed: int
    sort: str
    size: int = 4
    rows: int = 4
    features: int = 4
    forward: list[str] = field(default_factory=list)
    criterion: list[str] = field(default_factory=list)
    fault: SilentFault = NO_FAULT
    steps: int = 5
    parts: int = 1
    bad_pass: tuple[int, int] | None = None
    source: str = "random tensors"
    passes: str = "one backward"
    guard: str = "no guard"
    optimizer: str = loops.OPTIMIZERS[0]
    max_skips: int | str = 0
    scale: int | None = None
    validation: str | None = None
    validation_batches: int = 1
    validation_gap: int = 3
    inference_batches: int = 0
    is_sparse: bool = False
    max_norm: float | None = None
    reads_ahead: bool = False
    reads_loss: bool = False
    refills_before_backward: bool = False
    clips: bool = False
    clears_to_none: bool = True
    evaluates_in_thread: bool = False
    trains_in_thread: bool = False
    rebinds: bool = False
    sampled_batches: str | None = None  # Monte Carlo dropout goes through these.


def marked_line(source):
    lines = enumerate(source.splitlines(), 1)
    return next((number for number, line in lines if line.endswith(MARK)), None)


def program_of(seed):
    if seed % SEEDS_PER_STORY == 2:
        story = stories.story_of(seed)
        source = stories.source_of(story)
        return Program(
            seed, STORY, source, marked_line(source), max_skips=story.max_skips, traits=story.traits
        )
    plan = plan_of(seed)
    source = source_of(plan)
    return Program(
        seed,
        plan.sort,
        source,
        planted_line=marked_line(source),
        finding=plan.fault.code if plan.sort == SILENT else None,
        max_skips=plan.max_skips,
        has_scaler=plan.scale is not None,
        traits=traits_of(plan),
    )


def compiled_program_of(seed):
    """The same program, with its model and its loss under `torch.compile`, or None."""
    program = program_of(seed)
    if program.sort in (STORY, LARGE):
        return None
    # The oracle's hooks would break the graph at the very line that is to be found inside it.
    source = program.source.replace(faults.SEEN.strip("\n"), faults.UNSEEN.strip("\n"))
    source = re.sub(
        r"^(def (forward|criterion)\(\w+, \w+, \w+\))", COMPILED + r"\1", source, flags=re.M
    )
    return replace(program, source=source, planted_line=marked_line(source), is_compiled=True)


def traits_of(plan):
    optional = {
        "accumulation": plan.parts > 1,
        "16 steps or more": plan.steps >= 16,
        "a batch made ahead": plan.reads_ahead,
        "a GradScaler": plan.scale is not None,
        f"validation under {plan.validation}": plan.validation,
        "long inference": plan.inference_batches,
        "an evaluating thread": plan.evaluates_in_thread,
        "a training thread": plan.trains_in_thread,
        "an update that rebinds": plan.rebinds,
        "Monte Carlo dropout": plan.sampled_batches,
        f"max_skips={plan.max_skips}": True,
    }
    return (plan.source, plan.passes, plan.guard, *(name for name in optional if optional[name]))


def plan_of(seed):
    draw = random.Random(seed)
    if seed % SEEDS_PER_LARGE == SEEDS_PER_LARGE - 1:
        return large_plan(seed, draw)
    plan = Plan(seed, draw.choices(list(SHARES), list(SHARES.values()))[0])
    if plan.sort == SILENT or (plan.sort == WILD and draw.random() < 0.25):
        plan.fault = draw.choice(faults.SILENT)
    draw_loop(plan, draw)
    draw_recovery(plan, draw)
    draw_lines(plan, draw)
    if plan.sort in (HEALTHY, WILD) and draw.random() < 0.03:
        plan.forward.append(draw.choice(faults.RAISING))
    if plan.sort in (HEALTHY, NON_FINITE) and not plan.scale and plan.passes != "a critic":
        plan.rebinds = draw.random() < 0.15
    if plan.sort == HEALTHY and not plan.scale and draw.random() < 0.2:
        plan.sampled_batches = draw.choice(faults.REPEATED_BATCHES)
    return plan


def draw_loop(plan, draw):
    is_long = plan.fault.steps > 4 or draw.random() < (0.05 if plan.sort == NON_FINITE else 0.3)
    plan.steps = draw.randint(17, 20) if is_long else draw.randint(5, 6)
    plan.steps = max(plan.steps, plan.fault.steps + 1)
    plan.parts = draw.choice([1] * 7 + [2] if is_long else [1, 1, 1, 2, 3])
    plan.size = plan.rows = plan.features = 96 if draw.random() < 0.1 else draw.choice([4, 6])
    if is_long or plan.sort == WILD:
        plan.size = plan.rows = plan.features = min(plan.size, 16)
    plan.source = draw.choice([*loops.SOURCES, "lists"])
    plan.reads_ahead = draw.random() < (0.7 if plan.source == "lists" else 0.2)
    plan.passes = draw.choice([*loops.PASSES, "gradient caching", *["one backward"] * 4])
    if plan.passes == "gradient caching" and draw.random() < 0.5:
        plan.source, plan.reads_ahead = "lists", True  # Trainers that cache read their batches so.
    if plan.fault.code and plan.passes not in passes_that_keep(plan.fault):
        plan.passes = "one backward"
    plan.optimizer = draw.choice(loops.OPTIMIZERS)
    plan.reads_loss = draw.random() < 0.6
    plan.clips = draw.random() < 0.3
    plan.clears_to_none = draw.random() < 0.7
    if draw.random() < 0.3:
        plan.validation = draw.choice(loops.VALIDATION_CONTEXTS)
        plan.validation_gap = draw.randint(4, 8) if is_long else draw.randint(2, 3)
    plan.evaluates_in_thread = draw.random() < 0.1
    plan.trains_in_thread = draw.random() < 0.12
    plan.refills_before_backward = "NumPy" in plan.source and draw.random() < 0.5


def passes_that_keep(fault):
    """The other passes would give the weights the gradient that the fault has taken, or raise."""
    if fault.code == "revived-loss":
        return ["one backward"]
    unfit = ["a gradient penalty"]
    if fault.code == "zero-rate":
        unfit.append("a critic")  # One group at a rate of 0 is no finding.
    return [name for name in loops.PASSES if name not in unfit]


def draw_recovery(plan, draw):
    plan.max_skips = draw.choice([0, "auto"])
    if plan.sort == NON_FINITE:
        # Every op is scanned during the first two backward calls, so the bad pass comes later.
        plan.bad_pass = (plan.steps - draw.randint(2, 3), draw.randrange(plan.parts))
    if plan.sort not in (HEALTHY, NON_FINITE) or plan.passes == "a critic":
        return
    chance = draw.random() * (1 if plan.sort == NON_FINITE else 2)
    if chance < 0.4:
        plan.guard = draw.choice(list(loops.GUARDS)[1:])
        if loops.GUARDS[plan.guard].before_backward:
            plan.passes = "one backward"
    elif chance < 0.7 and plan.passes in ("one backward", "two losses", "retain_graph"):
        # The large scale overflows float16 in the first steps, as a scaler's does in earnest.
        plan.scale = 2**24 if plan.sort == HEALTHY and draw.random() < 0.5 else 2**4
        # If its first step is skipped, torch's fused SGD goes on with uninitialised momentum.
        plan.optimizer = plan.optimizer.replace("momentum=0.9, fused", "fused")


def draw_lines(plan, draw):
    unfit = ()
    if plan.passes == "a gradient penalty":
        unfit += lines.DIFFERENTIABLE_ONCE
    if plan.guard != "no guard" or plan.scale:
        unfit += lines.WRITES_BUFFER
    usual = [line for line in lines.FORWARD if not any(word in line for word in unfit)]
    count = draw.randint(1, 5) if plan.steps > 16 or plan.sort == WILD else draw.randint(3, 12)
    for line in draw.choices(usual, k=count):
        plan.forward += [line, "y = x"] if draw.random() < 0.25 else [line]
    plan.criterion = [draw.choice(lines.LOSSES)]
    if plan.sort == WILD:
        draw_wild_lines(plan, draw)
    else:
        count = draw.choice([0, 1, 1, 2, 3] if plan.sort == HEALTHY else [0, 0, 1])
        plan.criterion += draw.sample(lines.LOOK_ALIKES, count)
    if plan.sort == SILENT and plan.fault.code == "dead-loss-term":
        # The manual excuses any constant in a sum that has a pair `s - s.detach()`.
        plan.criterion = [term for term in plan.criterion if "surrogate" not in term]
    if plan.bad_pass:
        insert(draw.choice(faults.NON_FINITE) + MARK, plan.forward, draw)
    if plan.scale == 2**24:
        insert("x = x.tanh().half().float()", plan.forward, draw)
    if plan.fault.forward:
        insert(plan.fault.forward, plan.forward, draw)
    plan.criterion.append(plan.fault.term)
    plan.is_sparse = draw.random() < 0.5
    # Renormalising writes to the table, which an earlier use of it may have saved.
    if sum("net.table" in line for line in plan.forward) < 2:
        plan.max_norm = draw.choice([None, 1.0])


def insert(line, body, draw):
    body.insert(draw.randint(0, len(body)), line)


def draw_wild_lines(plan, draw):
    if plan.passes == "a gradient penalty":
        plan.passes = "gradient caching"
    for line in draw.choices(lines.WILD, k=draw.randint(2, 10)):
        insert(line, plan.forward, draw)
    tail = draw.choices(lines.WILD, k=draw.randint(0, 5))
    for line in draw.choices(lines.WILD_TERMS, k=draw.randint(1, 4)):
        insert(line, tail, draw)
    start = "y, s, n, a = x, kept['s'], kept['n'], kept['a']"
    revival = "if not {0}.requires_grad: {0} = {0}.detach().requires_grad_()"
    plan.forward = [start, *plan.forward, "x = (x + s + n).tanh()", revival.format("x")]
    plan.criterion = [start, *plan.criterion, *tail, revival.format("loss")]


def large_plan(seed, draw):
    plan = Plan(seed, LARGE, size=draw.choice([128, 256]), features=8, steps=2)
    kibibytes = draw.choice([256, 512, 1024, 2048])
    plan.rows = kibibytes * 256 // plan.size
    plan.forward = draw.choices(lines.ROW_WISE, k=draw.randint(2, 4))
    plan.criterion = ["loss = net.score(x).square().mean()"]
    plan.optimizer = draw.choice(loops.OPTIMIZERS)
    plan.max_skips = draw.choice([0, "auto"])
    plan.reads_loss = draw.random() < 0.5
    # The results of one such loop add up to several times what the bound on memory allows.
    batches = max(24, 160 * 1024 // (kibibytes * (len(plan.forward) + 1)))
    load = seed // SEEDS_PER_LARGE % 3
    if load == 0:
        plan.parts = min(batches, 96)
    elif load == 1:
        plan.validation = draw.choice(loops.VALIDATION_CONTEXTS)
        plan.validation_gap, plan.validation_batches = 2, 2 * batches
        plan.steps = 3
    else:
        plan.steps, plan.inference_batches = draw.choice([0, 1]), 2 * batches
    return plan


def uses(text, name):
    return re.search(rf"(?<![\w.]){re.escape(name)}\b", text) is not None


IMPORTS = """
import collections
import copy
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset
"""

GRADIENTS_OF = """
def gradients_of(module):
    return [each.grad for each in module.parameters() if each.grad is not None]
"""


def source_of(plan):
    functions = [
        block("def batches():", loops.SOURCES[plan.source]),
        block(
            "def forward(data, step, bad):", "x = y = net.first(data)", *plan.forward, "return x"
        ),
        block("def criterion(x, data, labels):", *plan.criterion, "return loss"),
        loop_of(plan),
        train_of(plan),
    ]
    text = joined(*functions)
    pieces = [
        f'"""Seed {plan.seed}, {plan.sort}. Watch it with max_skips={plan.max_skips!r}."""\n'
        + IMPORTS,
        joined(
            f"SEED, N, ROWS, FEATURES = {plan.seed}, {plan.size}, {plan.rows}, {plan.features}",
            f"LAST_STEP, BAD_PASS = {plan.steps - 1}, {plan.bad_pass}",
            f"IS_SPARSE, MAX_NORM = {plan.is_sparse}, {plan.max_norm}",
            "calls, log = collections.Counter(), {}",
            "numbers, shared = np.random.default_rng(SEED), np.zeros((ROWS, FEATURES), np.float32)",
        ),
        *(definition for name, definition in loops.DEFINITIONS.items() if uses(text, name)),
        plan.fault.definition,
        plan.bad_pass and faults.SEEN,
        GRADIENTS_OF,
        build_of(plan, text),
        *functions,
        block('if __name__ == "__main__":', "train(lambda *_: None)"),
    ]
    return "\n\n\n".join(piece.strip("\n") for piece in pieces if piece) + "\n"


def build_of(plan, text):
    constants = {name: value for name, value in loops.CONSTANTS.items() if uses(text, name)}
    layers = {name: layer for name, layer in loops.LAYERS.items() if uses(text, f"net.{name}")}
    return block(
        "def build():",
        f"global {', '.join(['net', 'own', 'constants', 'kept', *constants])}",
        "torch.manual_seed(SEED)",
        "own = torch.Generator().manual_seed(SEED)",
        *(f"{name} = {value}" for name, value in constants.items()),
        f"constants = [{', '.join(constants)}]",
        plan.sort == WILD
        and "kept = dict(x=torch.zeros(N, N), s=torch.tensor(0.25), n=0.75, a=shared.copy())",
        "net = nn.Module()",
        *(f"net.{name} = {layer}" for name, layer in layers.items()),
        plan.seed % 3 == 0 and "net.unused = nn.Linear(2, 2)",
        "linear" in layers
        and 'net.linear.register_forward_hook(lambda *_: calls.update(["module hook"]))',
    )


def passes_of(plan):
    guard = loops.GUARDS[plan.guard]
    loss = "scaler.scale(loss)" if plan.scale else "loss"

    def backward(call):
        return joined(
            plan.reads_loss and 'log["loss"] = loss.item()',
            plan.refills_before_backward and "shared[:] = numbers.normal(size=shared.shape)",
            guard.before_backward,
            'note("fact: backward", loss)',
            f"{loss}.backward({call[1]})",
            'note("loss", loss)',
            guard.after_backward,
        )

    return re.sub(r"BACKWARD\((.*)\)", backward, loops.PASSES[plan.passes])


def update_of(plan):
    guard = loops.GUARDS[plan.guard]
    step = "scaler.step(optimizer)" if plan.scale else "optimizer.step()"
    update = plan.fault.update or f"{step}\noptimizer.zero_grad(set_to_none={plan.clears_to_none})"
    return joined(
        guard.before_step,
        plan.guard != "no guard" and block("if is_bad:", 'note("skip", step)', guard.reaction),
        plan.clips and plan.scale and "scaler.unscale_(optimizers[0])",
        plan.clips and "nn.utils.clip_grad_norm_(dense, 1.0)",
        loops.REBINDING if plan.rebinds else block("for optimizer in optimizers:", update),
        plan.scale and "scale = scaler.get_scale()\nscaler.update()",
        plan.scale and block("if scaler.get_scale() < scale:", 'note("skip", step)'),
    )


def step_of(plan):
    validation = loops.VALIDATION.format(context=plan.validation, batches=plan.validation_batches)
    sampling = faults.MONTE_CARLO_DROPOUT.format(batches=plan.sampled_batches)
    return joined(
        plan.guard != "no guard" and "is_bad = False",
        block(
            f"for part in range({plan.parts}):",
            "data, labels = next(source)",
            "bad = float((step, part) == BAD_PASS)",
            passes_of(plan),
        ),
        'note("gradient", *gradients_of(net))',
        update_of(plan),
        plan.fault.after_step,
        plan.sampled_batches and joined(faults.PROBE_STEP, sampling),
        'note("weight", *net.parameters())',
        "states = [each for o in optimizers for s in o.state.values() for each in s.values()]",
        'note("state", *net.buffers(), *states)',
        'note("input", data, labels, *constants)',
        'note("generator", torch.get_rng_state(), own.get_state())',
        'note("calls", sorted(calls.items()), log)',
        plan.validation and block(f"if (step + 1) % {plan.validation_gap} == 0:", validation),
        plan.evaluates_in_thread and block("if step % 2 == 0:", loops.EVALUATION_IN_THREAD),
    )


def loop_of(plan):
    inference = block(
        f"for _ in range({plan.inference_batches}):",
        "data, labels = next(source)",
        "total += criterion(forward(data, 0, 0.0), data, labels).item()",
    )
    return block(
        "def loop(note, pool):",
        "build()",
        'dense = [each for name, each in net.named_parameters() if name != "table.weight"]',
        f"optimizers = [torch.optim.{plan.optimizer}]",
        any("net.table" in line for line in plan.forward)
        and "optimizers.append(torch.optim.SGD(net.table.parameters(), 0.01))",
        plan.rebinds and "optimizers, best = [], math.inf",
        plan.fault.set_up,
        plan.sampled_batches and faults.PROBE,
        plan.passes == "a critic" and loops.CRITIC,
        'note("fact: model", [net, critic], [*optimizers, critic_optimizer])'
        if plan.passes == "a critic"
        else 'note("fact: model", [net], optimizers)',
        plan.scale and f'scaler = torch.amp.GradScaler("cpu", {plan.scale}.0, growth_interval=4)',
        "source = one_ahead(batches())" if plan.reads_ahead else "source = batches()",
        plan.evaluates_in_thread and "evaluation = None",
        block(f"for step in range({plan.steps}):", step_of(plan)),
        plan.inference_batches
        and joined(
            "total = forward(next(source)[0], 0, 0.0).mean().item()",
            block("with torch.no_grad():", inference),
            'note("inference", total)',
        ),
        "source.close()",
        'note("weight", *net.parameters())',
        'note("generator", torch.get_rng_state(), own.get_state(), numbers.bit_generator.state)',
    )


def train_of(plan):
    call = "pool.submit(loop, note, pool).result()" if plan.trains_in_thread else "loop(note, pool)"
    return block(
        "def train(note):",
        "global take_note",
        "take_note = note",
        block("with ThreadPoolExecutor(2) as pool:", call),
    )
