"""Makes programs whose reports have many facts, as they load data and update in odd ways."""

import random
from dataclasses import dataclass

from fuzz.faults import MARK, SEEN
from fuzz.text import LIMIT, ORIGIN, block, joined

SAMPLES = 24

IMPORTS = """
import io

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.data import DataLoader, Dataset, Subset
"""


@dataclass(frozen=True)
class Fault:
    """Each field is the text for one place in a program."""

    sample: str = ""
    collation: str = ""
    set_up: str = ""
    batch: str = ""
    forward: str = ""
    after_step: str = ""
    has_bad_sample: bool = False
    needs_collator: bool = False
    rates: tuple[float, ...] = (0.01,)


LOADING = """
state = {{name: each.clone() for name, each in net.state_dict().items()}}
buffer = io.BytesIO()
np.save(buffer, np.where(numbers.random(state["{name}"].shape) < 0.2, np.{value}, 0.1))
buffer.seek(0)
state["{name}"] = torch.from_numpy(np.load(buffer).astype(np.float32))
seen(state["{name}"])
net.load_state_dict(state, assign={assigns})
net.get_parameter("{name}").requires_grad_({trains})
"""

FAULTS = {
    "a NaN in a sample": Fault(
        set_up="table[BAD, numbers.integers(N)] = np.nan", has_bad_sample=True
    ),
    "a sample of zeros": Fault(
        set_up="table[BAD] = 0",
        forward=f"x = seen(seen(x) / seen(x.norm(dim=1, keepdim=True))){MARK}",
        has_bad_sample=True,
    ),
    "a bad entry of a vector": Fault(
        set_up="table[BAD] = 0",
        forward=f"x = x * seen(seen(x.abs().sum(1)).log())[:, None]{MARK}",
        has_bad_sample=True,
    ),
    "a bad gradient": Fault(
        forward="x = x + net.gain * 0\n"
        f"x = x + seen(seen((x.square() + 1) * (step != 2)).sqrt()){MARK}"
    ),
    "a label out of range": Fault(
        sample=f"label = torch.tensor(CLASSES + 2 if index == BAD else 0){ORIGIN}",
        has_bad_sample=True,
    ),
    "a plain label out of range": Fault(
        sample="label = CLASSES if index == BAD else 1", has_bad_sample=True
    ),
    "padding out of range": Fault(
        collation=f"ids = torch.full((len(rows), 4), TOKENS){ORIGIN}\n"
        "for row, (_, tokens, _, _) in enumerate(rows):\n"
        f"    ids[row, : len(tokens)] = tokens{ORIGIN}",
        needs_collator=True,
    ),
    "an index that NumPy has written": Fault(
        batch="ids = ids.clone()\nif step == 2:\n    ids.numpy()[0, 0] = TOKENS"
    ),
    "float64 from a dataset": Fault(sample=f"features = features.double(){ORIGIN}"),
    "float64 from an array": Fault(sample="features = table[index].astype(np.float64)"),
    "float64 from a collator": Fault(collation=f"x = x.double(){ORIGIN}", needs_collator=True),
    "float64 by promotion": Fault(
        batch=f"spread = torch.from_numpy(np.ones(N)){ORIGIN}\nx = x / spread{ORIGIN}"
    ),
    "a loaded weight": Fault(set_up=LOADING),
    "a diverging run": Fault(rates=(1.5, 30.0, 1000.0)),
    "too little memory": Fault(
        after_step="kept.append(torch.ones(int(numbers.integers(1, 9)), 4096))\n"
        'note("fact: holder", "kept", kept)\n'
        "if step == 3:\n    torch.ones(2**50)"
    ),
}

STEP = "optimizer.step()\noptimizer.zero_grad()"
BY_HAND = """
with torch.no_grad():
    for weight in weights:
        {update}
net.zero_grad()
note("fact: update")
"""

OTHERS_OPTIMIZER = """
class Averaging(torch.optim.Optimizer):
    def __init__(self, weights, lr):
        super().__init__(weights, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                state = self.state[weight]
                if not state:
                    state.update(ahead=weight.clone(), mean=torch.zeros_like(weight))
                state["mean"].lerp_(weight.grad, 0.5)
                state["ahead"].sub_(state["mean"], alpha=group["lr"])
                weight.lerp_(state["ahead"], 0.9)
"""

# Each has the optimizer, if there is one, and the lines that take a step.
UPDATES = {
    "SGD": ("torch.optim.SGD(weights, RATE, momentum=0.5)", STEP),
    "Adam": ("torch.optim.Adam(weights, RATE, foreach=True)", STEP),
    "someone else's optimizer": ("Averaging(weights, RATE)", STEP),
    "an update by hand": (None, BY_HAND.format(update="weight -= RATE * weight.grad")),
    "an update through .data": (
        None,
        BY_HAND.format(update="weight.data.sub_(RATE * weight.grad)"),
    ),
}

SHARDING = """
dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
mesh = dist.init_device_mesh("cpu", (1,))
fully_shard(net.first, mesh=mesh)
fully_shard(net, mesh=mesh)
"""


@dataclass(frozen=True)
class Story:
    seed: int
    fault: str
    update: str
    has_collator: bool
    workers: int
    is_sharded: bool
    max_skips: int | str

    @property
    def traits(self):
        optional = {
            "a collator": self.has_collator,
            "a worker": self.workers,
            "FSDP2": self.is_sharded,
        }
        return (self.fault, self.update, *(name for name in optional if optional[name]))


def story_of(seed):
    draw = random.Random(seed)
    fault, update = draw.choice(list(FAULTS)), draw.choice(list(UPDATES))
    may_shard = UPDATES[update][0] and fault not in ("a loaded weight", "too little memory")
    return Story(
        seed,
        fault,
        update,
        has_collator=FAULTS[fault].needs_collator or draw.random() < 0.3,
        workers=int(draw.random() < 0.2),
        is_sharded=bool(may_shard) and draw.random() < 0.2,
        max_skips=draw.choice([0, "auto"]),
    )


def dataset_of(story, fault):
    return block(
        "class Rows(Dataset):",
        "def __len__(self):\n    return len(table)",
        block(
            "def __getitem__(self, index):",
            "features, label = seen(torch.from_numpy(table[index])), index % CLASSES",
            f"tokens = torch.arange({'1 + index % 4' if story.has_collator else 4})",
            fault.sample,
            f"return features, tokens, label, index{ORIGIN}",
        ),
    )


def collator_of(fault):
    return block(
        "def collate(rows):",
        f"x = torch.stack([torch.as_tensor(row[0]) for row in rows]){ORIGIN}",
        "ids = nn.utils.rnn.pad_sequence([row[1] for row in rows], batch_first=True)",
        fault.collation,
        f"labels = torch.tensor([int(row[2]) for row in rows]){ORIGIN}",
        "return x, ids, labels, torch.tensor([row[3] for row in rows])",
    )


def model_of(fault):
    return block(
        "class Net(nn.Module):",
        block(
            "def __init__(self):",
            "super().__init__()",
            f"self.table = nn.Embedding(TOKENS, N){LIMIT}",
            "self.first = nn.Linear(N, N)",
            f"self.head = nn.Linear(N, CLASSES){LIMIT}",
            "self.gain = nn.Parameter(torch.ones(N))",
        ),
        block(
            "def forward(net, x, ids, step):",
            fault.forward,
            "for weight in net.parameters():\n    seen(weight)",
            "x = seen(net.first(seen(x)))",
            "x = seen(x * net.gain)",
            "x = seen(x + seen(seen(net.table(seen(ids))).mean(1)))",
            "return seen(net.head(x))",
        ),
    )


def train_of(story, fault, draw):
    optimizer, update = UPDATES[story.update]
    loading = {
        "name": draw.choice(["first.weight", "head.weight", "gain"]),
        "value": draw.choice(["nan", "inf"]),
        "assigns": draw.random() < 0.5,
        "trains": draw.random() < 0.6,
    }
    dataset = draw.choice(["Rows()", f"Subset(Rows(), range({SAMPLES}))"])
    collator = "collate" if story.has_collator else None
    step = joined(
        'note("fact: batch", indices)',
        "seen(x), seen(ids)",
        fault.batch,
        "scores = net(seen(x), ids, step)",
        "loss = seen(F.cross_entropy(scores, seen(labels)))",
        "loss = seen(loss + seen(seen(scores.square()).mean()))",
        'note("fact: backward", loss)',
        "loss.backward()",
        'note("loss", loss)',
        'note("gradient", *(local(each.grad) for each in weights))',
        update,
        'note("weight", *map(local, net.parameters()))',
        "states = [each for o in optimizers for s in o.state.values() for each in s.values()]",
        'note("state", *map(local, states))',
        fault.after_step,
        "step += 1",
    )
    return block(
        "def train(note):",
        "global take_note, table",
        "take_note, kept, step = note, [], 0",
        "torch.manual_seed(SEED)",
        "numbers = np.random.default_rng(SEED)",
        f"table = numbers.normal(size=({SAMPLES}, N)).astype(np.float32)",
        "net, optimizers = Net(), []",
        'note("fact: model", [net], optimizers)',
        fault.set_up.format(**loading),
        fault.has_bad_sample and 'note("fact: bad samples", BAD)',
        len(fault.rates) > 1 and 'note("fact: rate", RATE)',
        story.is_sharded and SHARDING,
        "weights = [each for each in net.parameters() if each.requires_grad]",
        optimizer and f"optimizers.append(optimizer := {optimizer})",
        f"loader = DataLoader({dataset}, {draw.choice([4, 6, 12])}, shuffle=True, "
        f"num_workers={story.workers}, collate_fn={collator})",
        block("for _ in range(2):", block("for x, ids, labels, indices in loader:", step)),
    )


def source_of(story):
    draw, fault = random.Random(-story.seed), FAULTS[story.fault]
    pieces = [
        f'"""Seed {story.seed}: {story.fault}. Watch it with max_skips={story.max_skips!r}."""\n'
        + IMPORTS,
        joined(
            f"SEED, N, CLASSES, TOKENS = {story.seed}, {draw.choice([5, 8, 20])}, 3, 7",
            f"BAD, RATE = {draw.randrange(SAMPLES)}, {draw.choice(fault.rates)}",
        ),
        SEEN,
        'def local(tensor):\n    return getattr(tensor, "_local_tensor", tensor)',
        "Averaging" in str(UPDATES[story.update][0]) and OTHERS_OPTIMIZER,
        dataset_of(story, fault),
        story.has_collator and collator_of(fault),
        model_of(fault),
        train_of(story, fault, draw),
        block('if __name__ == "__main__":', "train(lambda *_: None)"),
    ]
    return "\n\n\n".join(piece.strip("\n") for piece in pieces if piece) + "\n"
