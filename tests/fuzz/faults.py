"""The faults that are planted. The line that is to be blamed ends in `MARK`."""

from dataclasses import dataclass

from fuzz.lines import lines_of
from fuzz.text import block, joined

MARK = "  # <- blame"

# A program shows the oracle a value, and later its gradient, by passing it through `seen`.
# A write through a view drops that view's hooks, so its gradients are seen in the base.
SEEN = """
def see_gradient(gradient):
    if gradient is not None:
        take_note("fact: value", gradient)


def seen(value):
    take_note("fact: value", value)
    if getattr(value, "grad_fn", None):
        value.register_hook(see_gradient)
    return value


def row_seen(value):
    if value.grad_fn:
        value.register_hook(lambda each: see_gradient(None if each is None else each[1]))
    return value
"""

UNSEEN = """
def seen(value):
    return value


row_seen = seen
"""

# `bad` is 1.0 in the one bad pass, and 0.0 otherwise.
NON_FINITE = lines_of("""
x = x + seen(seen(x.square() + 1 - 1e30 * bad).log())
x = x + seen(seen(x.square() + 1 - 1e30 * bad).sqrt())
x = x + seen(seen(x.tanh() + 200 * bad).exp())
x = seen(seen(x) / seen(1 - bad * eye.float()))
x = x + seen(seen(x.tanh() / 2 + 3 * bad).acos())
x = x + seen(seen(x.tanh() + 1e6 * bad).half()).float()
x = x + seen(seen(x.square() + 1 - 1e30 * bad * eye).pow(seen(0.5)))
x = x + seen(seen((x.square() + 1) * (1 - bad)).sqrt())
x = x + seen(seen(torch.rand(N, N) + 0.01 - 0.6 * bad).log())
x = x + seen(seen(F.dropout(x.square() + 1, 0.5) + 1 - bad).log())
x = row_seen(x.clone()); seen(seen(x[1]).div_(seen(1 - bad))); row_seen(x)
x = x + seen(seen(torch.rand(N, N, generator=own) + 0.01 - 0.6 * bad).sqrt_())
""")

# Each raises in the last step, at once or in backward, so that exceptions are compared too.
RAISING = lines_of("""
if step == LAST_STEP: x = x @ torch.ones(N + 1, N)
if step == LAST_STEP: x = x[torch.full((N,), N)]
if step == LAST_STEP: x = x.sigmoid().mul_(2)
if step == LAST_STEP: x = torch.mm(x, y.double())
""")


@dataclass(frozen=True)
class SilentFault:
    """Each field after `steps` is the text for one place in a program."""

    code: str
    steps: int  # The manual promises the finding after this many optimizer steps.
    definition: str = ""
    set_up: str = ""
    forward: str = ""
    term: str = ""
    update: str = ""
    after_step: str = ""


MARKED_STEP = f"optimizer.step(){MARK}"

# The probe is a second model, which is trained after each step of the first.
PROBE = """
probe = nn.Sequential(nn.Linear(6, 6), nn.Dropout(), nn.Linear(6, 3))
probe_optimizer, probe_rows = torch.optim.SGD(probe.parameters(), 0.01), torch.eye(6)
"""
PROBE_STEP = """
probe(probe_rows).square().mean().backward()
probe_optimizer.step()
probe_optimizer.zero_grad()
"""
PROBE_SCORE = 'with torch.no_grad():\n    log["score"] = probe(probe_rows).mean().item()'
# Without the last call of `train`, the passes would never be examined as a validation.
MONTE_CARLO_DROPOUT = """
probe.eval()
probe.train()
with torch.no_grad():
    log["votes"] = [probe(rows).argmax(1).tolist() for rows in {batches}]
probe.train()
"""
REPEATED_BATCHES = lines_of("""
[probe_rows] * 5
[probe_rows.repeat(5, 1)]
((probe_rows - 0.5) / 2 for _ in range(5))
(probe_rows[:2] for _ in range(5))
(rows for _ in range(4) for rows in probe_rows.split(2))
(rows for _ in range(4) for rows in DataLoader(probe_rows, 2))
""")

SILENT = [
    SilentFault(
        "dead-loss-term",
        4,
        term=f"extra = net.first(data).square().mean().item(){MARK}\nloss = loss + extra",
    ),
    SilentFault(
        "dead-loss-term",
        4,
        term=f"extra = net.first.weight.abs().sum().detach(){MARK}\nloss = loss + 0.01 * extra",
    ),
    SilentFault(
        "dead-loss-term",
        4,
        term=f"parts = [row.mean().item() for row in net.first(data)[:2]]{MARK}\n"
        "loss = loss + torch.tensor(parts).sum()",
    ),
    SilentFault("revived-loss", 4, term=f"loss = loss.detach().requires_grad_(){MARK}"),
    SilentFault(
        "revived-loss", 4, term=f"loss = torch.tensor(loss.item(), requires_grad=True){MARK}"
    ),
    SilentFault(
        "revived-loss",
        4,
        term=f"predicted = net.first(data).argmax(1){MARK}\n"
        "loss = (predicted != labels).float().mean().requires_grad_()",
    ),
    SilentFault(
        "cut-weight",
        16,
        forward=f"bands = net.side(data).detach().numpy(){MARK}\n"
        "x = x + torch.from_numpy(np.tanh(bands))",
    ),
    SilentFault("cut-weight", 16, forward=f"x = x + torch.tensor(net.side(data)){MARK}"),
    SilentFault("cut-weight", 16, forward=f"x = x + (net.side(data) > 0).float(){MARK}"),
    SilentFault(
        "cut-by-checkpoint",
        16,
        forward=f"x = x + checkpoint(net.side, data, use_reentrant=True){MARK}",
    ),
    SilentFault(
        "unregistered-parameter",
        16,
        definition=f"""
class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(N, N)
        self.experts = [nn.Linear(N, N), nn.Linear(N, N)]{MARK}

    def forward(self, x):
        return self.gate(x) + sum(expert(x) for expert in self.experts)
""",
        forward="x = net.mixture(x)",
    ),
    SilentFault(
        "stale-optimizer",
        16,
        set_up=f"net.side = nn.Linear(N, N){MARK}",
        forward="x = net.side(x)",
    ),
    SilentFault("cleared-early", 16, update=f"optimizer.zero_grad(){MARK}\noptimizer.step()"),
    SilentFault("never-cleared", 4, update=MARKED_STEP),
    SilentFault("flat-op", 16, forward=f"x = x + net.side(data).round(){MARK}"),
    SilentFault("flat-op", 16, forward=f"x = x + net.gate(x).softmax(1){MARK}"),
    SilentFault(
        "lost-to-rounding",
        16,
        set_up="coarse = nn.Parameter(torch.ones(N, dtype=torch.bfloat16))\n"
        "net.first.register_forward_hook(lambda module, inputs, result: result * coarse)\n"
        "optimizers.append(torch.optim.Adam([coarse], 1e-5))",
        update=f"{MARKED_STEP}\noptimizer.zero_grad()",
    ),
    SilentFault(
        "zero-rate",
        16,
        set_up="for optimizer in optimizers:\n    optimizer.param_groups[0].update(lr=0.0)",
        update=f"{MARKED_STEP}\noptimizer.zero_grad()",
    ),
    SilentFault(
        "broadcast",
        1,
        term=f"prices = labels.float()\nerror = net.score(x) - prices{MARK}\n"
        "loss = loss + 0.01 * error.square().mean()",
    ),
    SilentFault(
        "broadcast",
        1,
        term="shares = (labels + 1.0).view(-1, 1, 1, 1)\n"
        f"weighted = shares * net.score(x).view(-1).square(){MARK}\n"
        "loss = loss + 0.01 * weighted.mean()",
    ),
    SilentFault(
        "squashed-twice",
        1,
        term=f"scores = net.head(x).softmax(1){MARK}\n"
        "loss = loss + F.cross_entropy(scores, labels)",
    ),
    SilentFault(
        "squashed-twice",
        1,
        term=f"scores = net.score(x).sigmoid(){MARK}\n"
        "loss = loss + F.binary_cross_entropy_with_logits(scores.view(-1), (labels > 1).float())",
    ),
    SilentFault(
        "diverging",
        20,  # The explosion begins within four steps, and must last for 16.
        set_up="net.tower = nn.Sequential(*(nn.Linear(6, 6) for _ in range(8)))\n"
        f"optimizers.append(torch.optim.Adam(net.tower.parameters(), 1.0)){MARK}",
        term="loss = loss + (net.tower(torch.eye(6)) - 1).square().mean()",
    ),
    SilentFault(
        "wrong-mode",
        8,
        set_up=PROBE,
        after_step=joined(PROBE_STEP, block("if step == 2:", f"probe.eval(){MARK}", PROBE_SCORE)),
    ),
    SilentFault(
        "wrong-mode",
        4,
        set_up=PROBE,
        after_step=joined(
            PROBE_STEP, "probe.eval()", f"probe.train(){MARK}", PROBE_SCORE, "probe.train()"
        ),
    ),
    SilentFault(
        "repeated-data",
        4,
        set_up=joined(
            PROBE,
            "sampler = torch.utils.data.DistributedSampler(probe_rows, 1, 0)",
            "probe_loader = DataLoader(probe_rows, 3, sampler=sampler)",
        ),
        after_step=block(f"for probe_rows in probe_loader:{MARK}", PROBE_STEP),
    ),
    SilentFault(
        "escaped-nan",
        16,
        term=f"metric = (x.detach().tanh() - 2).log().mean(){MARK}\nlog['metric'] = metric.item()",
    ),
]
