"""The catalogue of what surrounds a forward pass: layers, loaders, passes, guards, validation."""

from dataclasses import dataclass

from fuzz.lines import lines_of

OPTIMIZERS = lines_of("""
SGD(dense, 0.01)
SGD(dense, 0.01, momentum=0.9, nesterov=True, foreach=True)
SGD(dense, 0.01, momentum=0.9, fused=True)
Adam(dense, 0.01)
Adam(dense, 0.01, amsgrad=True, foreach=True)
AdamW(dense, 0.01, fused=True)
RMSprop(dense, 0.001, centered=True)
Adagrad(dense, 0.01)
NAdam(dense, 0.01)
Adafactor(dense, 0.01)
""")

# A program gets only the layers, constants and definitions whose names it uses.
LAYERS = {
    "first": "nn.Linear(FEATURES, N)",
    "linear": "nn.Linear(N, N)",
    "side": "nn.Linear(N, N)",
    "head": "nn.Linear(N, N)",
    "score": "nn.Linear(N, 1)",
    "gate": "nn.Linear(N, 1)",
    "norm": "nn.LayerNorm(N)",
    "batch": "nn.BatchNorm1d(N)",
    "instance": "nn.InstanceNorm1d(N, track_running_stats=True)",
    "conv": "nn.Conv2d(1, 1, 3, padding=1)",
    "lstm": "nn.LSTM(N, N, batch_first=True)",
    "cell": "nn.GRUCell(N, N)",
    "spectral": "nn.utils.parametrizations.spectral_norm(nn.Linear(N, N))",
    "table": "nn.Embedding(N, N, sparse=IS_SPARSE, max_norm=MAX_NORM)",
    "bag": "nn.EmbeddingBag(N, N)",
    "mixture": "Experts()",
    "average": "nn.Buffer(torch.zeros(N, N))",
}

CONSTANTS = {
    "perm": "torch.randperm(N)",
    "eye": "torch.eye(N, dtype=torch.bool)",
    "future": "torch.ones(N, N, dtype=torch.bool).triu(1)",
    "scratch": "torch.zeros(N, N)",
    "missing": 'torch.ones(N, N).fill_diagonal_(float("nan"))',
    "codes": "torch.randn(N, N) / 4",
}

DEFINITIONS = {
    "counted": """
@torch.library.custom_op(f"fuzz{SEED}::counted", mutates_args=())
def counted(a: torch.Tensor) -> torch.Tensor:
    calls["counted"] += 1
    return a.cos()
""",
    "bump": """
@torch.library.custom_op(f"fuzz{SEED}::bump", mutates_args=["a"])
def bump(a: torch.Tensor) -> None:
    calls["bump"] += 1
    a.add_(1)
""",
    "Doubled": """
class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a):
        calls["forward"] += 1
        return a * 2

    @staticmethod
    def backward(ctx, gradient):
        calls["backward"] += 1
        return gradient * 2
""",
    "hooked": """
def count_and_halve(gradient):
    calls["hook"] += 1
    return None if gradient is None else gradient / 2


def hooked(a):
    if a.requires_grad:
        a.register_hook(count_and_halve)
    return a
""",
    "has_graph": """
def has_graph(a):
    return torch.is_grad_enabled() and a.requires_grad
""",
    "is_broken": """
def is_broken(number):
    return not math.isfinite(number)
""",
    "one_ahead": """
def one_ahead(source):
    upcoming = next(source)
    while True:
        batch, upcoming = upcoming, next(source)
        yield batch
""",
    "evaluate": """
def evaluate(frozen, seed):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        samples = [torch.randn(ROWS, FEATURES, generator=generator) for _ in range(3)]
        return torch.stack([frozen(each).tanh().mean() for each in samples])
""",
}

# Each is the body of a generator of `data` and `labels`. No other thread draws from the default
# generator, as the order of the draws would then differ from run to run.
SOURCES = {
    "random tensors": """
while True:
    yield torch.randn(ROWS, FEATURES), torch.randint(N, (ROWS,))
""",
    "lists": """
while True:
    rows, labels = numbers.normal(size=(ROWS, FEATURES)), numbers.integers(N, size=ROWS)
    yield torch.tensor(rows.tolist()), torch.tensor(labels.tolist())
""",
    "a DataLoader": """
dataset = TensorDataset(torch.randn(3 * ROWS, FEATURES), torch.randint(N, (3 * ROWS,)))
loader = DataLoader(dataset, ROWS, shuffle=True)
while True:
    yield from loader
""",
    "a prefetching thread": """
generator = torch.Generator().manual_seed(SEED)

def load():
    data = torch.randn(ROWS, FEATURES, generator=generator)
    return data, torch.randint(N, (ROWS,), generator=generator)

with ThreadPoolExecutor(1) as pool:
    upcoming = pool.submit(load)
    while True:
        batch = upcoming.result()
        upcoming = pool.submit(load)
        yield batch
""",
    "a buffer shared with NumPy": """
data = torch.from_numpy(shared)
while True:
    shared[:] = numbers.normal(size=shared.shape)
    yield data, torch.from_numpy(numbers.integers(N, size=ROWS))
""",
}

# Each handles one micro-batch. `BACKWARD(...)` stands for a call on `loss`, with what goes with it.
PASSES = {
    "one backward": """
loss = criterion(forward(data, step, bad), data, labels)
BACKWARD()
""",
    "a gradient penalty": """
data = data.detach().requires_grad_()
note("fact: input", data)
loss = criterion(forward(data, step, bad), data, labels)
(slope,) = torch.autograd.grad(loss, data, create_graph=True)
note("gradient", slope)
loss = loss + slope.square().mean()
BACKWARD()
""",
    "gradient caching": """
with torch.no_grad():
    cached = forward(data, step, bad)
cached = cached.detach().requires_grad_()
note("fact: input", cached)
loss = criterion(cached, data, labels)
BACKWARD()
if cached.grad is not None:
    note("gradient", cached.grad)
    again = forward(data, step, bad)
    note("fact: backward")
    again.backward(cached.grad)
""",
    "two losses": """
loss = net.first(data).sin().mean()
BACKWARD()
loss = criterion(forward(data, step, bad), data, labels)
BACKWARD()
""",
    "retain_graph": """
features = forward(data, step, bad)
loss = criterion(features, data, labels)
BACKWARD(retain_graph=True)
loss = features.sin().mean()
BACKWARD()
""",
    "a critic": """
features = forward(data, step, bad)
loss = F.softplus(critic(features.detach())).mean() + F.softplus(-critic(data)).mean()
critic_optimizer.zero_grad()
BACKWARD()
note("gradient", *gradients_of(critic))
critic_optimizer.step()
note("weight", *critic.parameters())
loss = criterion(features, data, labels) + F.softplus(-critic(features)).mean()
BACKWARD()
""",
}

# The comparison is no test for NaN, and the update writes to no tensor.
REBINDING = """
if loss < best:
    best = loss.item()
for weight in net.parameters():
    if weight.grad is not None:
        weight.data = weight.data - 0.01 * weight.grad.to_dense()
net.zero_grad()
note("fact: update")
"""

CRITIC = """
critic = nn.Sequential(nn.Linear(N, N), nn.Tanh(), nn.Linear(N, 1))
critic_optimizer = torch.optim.SGD(critic.parameters(), 0.01)
"""


@dataclass(frozen=True)
class Guard:
    """A test that sets `is_bad`, in one of three places, and what the loop then does."""

    before_backward: str = ""
    after_backward: str = ""
    before_step: str = ""
    reaction: str = "net.zero_grad()\ncontinue"


GUARDS = {
    "no guard": Guard(),
    "a test of the loss": Guard(after_backward="is_bad |= not torch.isfinite(loss)"),
    "a test in a helper": Guard(after_backward="is_bad |= is_broken(loss.item())"),
    "a test in a helper that ends the loop": Guard(
        after_backward="is_bad |= is_broken(loss.item())", reaction="break"
    ),
    "a test before backward": Guard(
        before_backward="if not math.isfinite(loss.item()):\n    is_bad = True\n    break"
    ),
    "a test of the norm": Guard(
        before_step="is_bad = not nn.utils.clip_grad_norm_(dense, 10.0).isfinite()"
    ),
}

VALIDATION = """
net.eval()
total = 0.0
for _ in range({batches}):
    data, labels = next(source)
    with {context}:
        total += criterion(forward(data, step, 0.0), data, labels).item()
net.train()
note("validation", total)
"""

VALIDATION_CONTEXTS = ["torch.no_grad()", "torch.inference_mode()", "torch.enable_grad()"]

# The thread works on its copy while the next step runs.
EVALUATION_IN_THREAD = """
if evaluation is not None:
    note("evaluation", evaluation.result())
evaluation = pool.submit(evaluate, copy.deepcopy(net.first).requires_grad_(False), step)
"""
