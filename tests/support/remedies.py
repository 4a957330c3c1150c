"""Faulty programs that can also follow the advice of their own report.

Each takes the words of one remedy, or "" for none, and returns a loss.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

REMEDIES = {}


def cured_by(*remedies, says):
    """``says`` is in the headline, and each of ``remedies`` in the help."""

    def add(program):
        REMEDIES[program.__name__] = program, says, remedies

    return add


def leaf(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, requires_grad=True)


@cured_by("(x + eps).sqrt()", "x.clamp(min=eps).sqrt()", says="the gradient of sqrt at zero")
def slope_of_sqrt(fix):
    x = leaf(0.0, 1.0)
    return (x + 1e-6 if "+" in fix else x.clamp(min=1e-6) if fix else x).sqrt()


@cured_by("clamp the base", says="the gradient of a power below 1")
def slope_of_power(fix):
    x = leaf(0.0, 1.0)
    return (x.clamp(min=1e-6) if fix else x) ** 0.3


@cured_by("clamp its input", says="the gradient of log at zero")
def slope_of_log(fix):
    x = leaf(0.0, 1.0)
    return (x.clamp(min=1e-6) if fix else x).log().clamp(min=-9)


@cured_by("clamp its input", says="the gradient of log at zero")
def slope_of_log_in_torchscript(fix):
    unit = torch.jit.CompilationUnit("def f(x):\n  return 2 * torch.log(x).clamp(min=-9.0)\n")
    for _ in range(4):  # Only then are its ops under one node.
        unit.f(leaf(2.0, 1.0)).sum().backward()
    x = leaf(0.0, 1.0)
    return unit.f(x.clamp(min=1e-6) if fix else x)


@cured_by("[-1 + eps, 1 - eps]", says="the gradient of acos at 1 or -1")
def slope_of_acos(fix):
    x = leaf(1.0, 0.5)
    return (x.clamp(-1 + 1e-6, 1 - 1e-6) if fix else x).acos()


@cured_by("[-1 + eps, 1 - eps]", says="asin of 1.5")
def outside_unit_range(fix):
    x = leaf(1.5, 0.5)
    return (x.clamp(-1 + 1e-6, 1 - 1e-6) if fix else x).asin()


@cured_by("add a small eps", "clamp it away", says="0 / 0")
def zero_by_zero(fix):
    x = leaf(0.0, 1.0)
    return x / (x + 1e-6 if "add" in fix else x.clamp(min=1e-6) if fix else x)


@cured_by("add a small eps", says="a division by zero")
def reciprocal(fix):
    return 1 / (leaf(0.0, 1.0) + (1e-6 if fix else 0))


@cured_by("add a small eps", says="a negative power of zero")
def reciprocal_root(fix):
    return (leaf(0.0, 1.0) + (1e-6 if fix else 0)).rsqrt()


@cured_by("clamp the input", says="the log of zero")
def log_of_zero(fix):
    x = leaf(0.0, 1.0)
    return (x.clamp(min=1e-6) if fix else x).log()


@cured_by("clamp it", says="the log of a negative number")
def log_of_negative(fix):
    x = leaf(-1.0, 1.0)
    return (x.clamp(min=1e-6) if fix else x).log()


@cured_by("min=eps", says="the square root of a negative number")
def root_of_negative(fix):
    x = leaf(-1e-8, 1.0)
    return (x.clamp(min=1e-6) if fix else x).sqrt()


@cured_by("clamp it", "x.sign() * x.abs() ** p", says="a negative base")
def fractional_power(fix):
    x = leaf(-1.0, 1.0)
    return x.sign() * x.abs() ** 1.5 if "sign" in fix else (x.clamp(min=0) if fix else x) ** 1.5


@cured_by("clamp it to a small eps", says="a negative base")
def negative_fractional_power(fix):
    x = leaf(-1.0, 0.0, 1.0)
    return (x.clamp(min=1e-6) if fix else x[::2]) ** -0.5


@cured_by("sigmoid", says="an overflow in exp")
def logistic_by_hand(fix):
    x = leaf(100.0, 1.0)
    return x.sigmoid() if fix else x.exp() / (1 + x.exp())


@cured_by("leave one position unmasked", "torch.finfo(dtype).min", says="a fully masked softmax")
def masked_row(fix):
    mask = torch.tensor(["leave" not in fix, True])
    low = torch.finfo(torch.float32).min if "finfo" in fix else -math.inf
    return leaf(0.0, 1.0).masked_fill(mask, low).softmax(0)


@cured_by("masked_fill before multiplying", says="0 times a masked value")
def zero_times_mask(fix):
    mask = torch.tensor([True, False])
    logs = leaf(0.0, 1.0).masked_fill(mask, -math.inf).log_softmax(0)
    return (logs.masked_fill(mask, 0) if fix else logs) * ~mask


@cured_by("divide its sum by max(count, 1)", says="a mean over no values")
def mean_of_nothing(fix):
    chosen = leaf(1.0, 2.0)[2:]
    return chosen.sum() / max(len(chosen), 1) if fix else chosen.mean()


@cured_by("at least two", "correction=0", says="the var of one sample")
def one_sample(fix):
    return leaf(1.0, 2.0)[: 2 if "two" in fix else 1].var(correction=0 if "=" in fix else 1)


@cured_by("drop the samples", 'reduction="sum"', says="labels are all ignored")
def ignored_labels(fix):
    logits, labels = leaf([1.0, 2.0]), torch.tensor([0 if "drop" in fix else -100])
    if "sum" in fix:
        return F.cross_entropy(logits, labels, reduction="sum") / max(int((labels >= 0).sum()), 1)
    return F.cross_entropy(logits, labels)


@cured_by("divide by max(count, 1)", says="labels are all ignored")
def ignored_labels_counted_by_hand(fix):
    labels = torch.tensor([-100])
    count = (labels >= 0).sum()
    total = F.cross_entropy(leaf([1.0, 2.0]), labels, reduction="sum")
    return total / (count.clamp(min=1) if fix else count)


@cured_by("subtract the maximum", "logsumexp", says="an overflow in exp")
def exp_overflow(fix):
    x = leaf(100.0, 1.0)
    return x.logsumexp(0) if "log" in fix else (x - x.max() if fix else x).exp().sum().log()


@cured_by("scale the operands down", "bfloat16 or float32", says="an overflow in mul")
def half_overflow(fix):
    x = leaf(300.0, dtype=torch.bfloat16 if "bfloat16" in fix else torch.float16)
    x = x / 100 if "scale" in fix else x
    return x * x


@cured_by("bfloat16 or float32", says="an overflow in a cast to float16")
def cast_overflow(fix):
    return leaf(1e6).to(torch.bfloat16 if fix else torch.float16)


@cured_by("scale the input down", says="an overflow in layer_norm")
def norm_overflow(fix):
    return F.layer_norm(leaf(*[1e25, -2e25] * 16) * (1e-25 if fix else 1), (32,))


@cured_by("make the input safe first", says="the gradient of log")
def unselected_branch(fix):
    x = leaf(0.0, 4.0)
    return torch.where(x > 0, (torch.where(x > 0, x, 1.0) if fix else x).log(), 0)


@cured_by("drop such samples", "shorten the input less", "zero_infinity=True", says="ctc_loss")
def ctc(fix):
    logs = torch.randn(8, 2, 5, requires_grad=True).log_softmax(2)
    lengths = [8, 8 if "less" in fix else 2]
    rows = 1 if "drop" in fix else 2
    targets = torch.tensor([[1, 2, 3]] * rows)
    return F.ctc_loss(logs[:, :rows], targets, lengths[:rows], [3] * rows, zero_infinity="=" in fix)


@cured_by("a finite number such as -1e4", says="kl_div of a masked")
def masked_divergence(fix):
    logs = leaf(0.0, 1.0).masked_fill(torch.tensor([True, False]), -1e4 if fix else -math.inf)
    return F.kl_div(logs.log_softmax(0), torch.tensor([0.0, 1.0]), reduction="sum")


@cured_by("detach() the target", "log_target=True", says="kl_div at a target of 0")
def zero_target(fix):
    scores, logs = leaf(0.0, 200.0), leaf(1.0, 2.0).log_softmax(0)
    if "log" in fix:
        return F.kl_div(logs, scores.log_softmax(0), reduction="sum", log_target=True)
    return F.kl_div(logs, (scores.detach() if fix else scores).softmax(0), reduction="sum")


@cured_by("softmax of your scores", "log_target=True", says="kl_div of a negative target")
def negative_target(fix):
    target = torch.tensor([1.0, 2.0]).log_softmax(0)
    target = target.softmax(0) if "scores" in fix else target
    return F.kl_div(leaf(1.0, 2.0).log_softmax(0), target, reduction="sum", log_target="=" in fix)


@cured_by("a different small number", "detach() the eigenvectors", says="eigh at equal eigenvalues")
def equal_eigenvalues(fix):
    matrix = torch.eye(3, requires_grad=True)
    jitter = torch.diag(torch.arange(3.0)) * (1e-3 if "number" in fix else 0)
    values, vectors = torch.linalg.eigh(matrix + jitter)
    return (vectors.detach() if "detach" in fix else vectors) * values


@cured_by("add a little noise", "svdvals", says="the gradient of svd")
def equal_singular_values(fix):
    matrix = torch.eye(3, requires_grad=True) + torch.randn(3, 3) * (1e-2 if "noise" in fix else 0)
    return torch.linalg.svdvals(matrix) if "vals" in fix else torch.linalg.svd(matrix).U


@cured_by("torch.where(z.abs() < 1e-6, 1e-6, z)", says="the gradient of angle near 0")
def angle(fix):
    z = leaf(1e-30 + 0j, 1j, dtype=torch.complex64)
    return (torch.where(z.abs() < 1e-6, 1e-6, z) if fix else z).angle()


@cured_by("leave that row out", "divide torch.cov(x)", says="corrcoef of a variable that is const")
def constant_variable(fix):
    x = leaf([1.0, 1, 1], [1.0, 2, 4], [3.0, 1, 2])
    if "cov" in fix:
        spread = (x.var(1) + 1e-6).sqrt()
        return torch.cov(x) / spread.outer(spread)
    return torch.corrcoef(x[1:] if fix else x)


@cured_by("pass eps=1e-4", "call it in float32", says="normalize of a vector of length 0")
def normalize_in_half(fix):
    x = leaf([0.0, 0.0], dtype=torch.float32 if "32" in fix else torch.float16)
    return F.normalize(x, eps=1e-4 if "eps" in fix else 1e-12).detach() + x


@cured_by("pass an eps above 0", says="normalize of a vector of length 0")
def normalize_without_eps(fix):
    return F.normalize(leaf([0.0, 0.0]), eps=1e-6 if fix else 0)


@cured_by("do not start this weight at 0", says="spectral_norm of a weight that is all 0")
def spectral_norm(fix):
    layer = nn.Linear(2, 2)
    nn.init.constant_(layer.weight, 1 if fix else 0)
    return parametrizations.spectral_norm(layer)(torch.ones(2))


@cured_by("set its magnitude", says="weight_norm of a row that is all 0")
def weight_norm(fix):
    layer = nn.Linear(2, 2)
    if not fix:
        nn.init.zeros_(layer.weight)
    nn.init.zeros_(parametrizations.weight_norm(layer).parametrizations.weight.original0)
    return layer(torch.ones(2))


@cured_by("key_padding_mask[:, 0] = False", says="whose keys are all masked")
def masked_keys(fix):
    x, mask = torch.ones(1, 2, 4), torch.tensor([[not fix, True]])
    return nn.MultiheadAttention(4, 1, batch_first=True)(x, x, x, key_padding_mask=mask)[0]


@cured_by("use log_softmax", says="the log of zero")
def softmax_underflow(fix):
    x = leaf(0.0, 200.0)
    return x.log_softmax(0) if fix else x.softmax(0).log()


@cured_by("use logsigmoid", says="the log of zero")
def sigmoid_underflow(fix):
    x = leaf(-200.0)
    return F.logsigmoid(x) if fix else x.sigmoid().log()


@cured_by("use logsumexp", says="the log of zero")
def exp_underflow(fix):
    x = leaf(-200.0, -210.0)
    return x.logsumexp(0) if fix else x.exp().sum().log()


@cured_by("subtract the maximum before exp", says="0 / 0")
def exp_underflow_in_a_divisor(fix):
    x = leaf(-200.0, -210.0)
    weights = (x - x.max() if fix else x).exp()
    return weights / weights.sum()


@cured_by("keep these values in float32", "use bfloat16", says="the log of zero")
def cast_underflow(fix):
    dtype = torch.bfloat16 if "bfloat16" in fix else torch.float32 if fix else torch.float16
    return leaf(1e-9, 1.0).to(dtype).log()


@cured_by("torch.nn.init", says="never initialised")
def uninitialised(fix):
    torch.use_deterministic_algorithms(True)
    try:
        memory = torch.empty(2)
    finally:
        torch.use_deterministic_algorithms(False)
    return leaf(1.0, 2.0) * (nn.init.normal_(memory) if fix else memory)


@cured_by("keep the weights in float32", "eps=1e-4", says="float16 optimizer step")
def half_precision_adam(fix):
    weight = leaf(1.0, dtype=torch.float32 if "32" in fix else torch.float16)
    weight.grad = torch.zeros_like(weight)
    torch.optim.Adam([weight], eps=1e-4 if "eps" in fix else 1e-8).step()
    return weight


@cured_by("A + 1e-4 * torch.eye(n)", says="cholesky")
def cholesky(fix):
    return torch.linalg.cholesky(leaf([1.0, 1], [1.0, 1]) + torch.eye(2) * (1e-4 if fix else 0))


@cured_by("to its diagonal", "pinv", says="inv")
def singular(fix):
    matrix = leaf([1.0, 1], [1.0, 1]) + torch.eye(2) * (1e-4 if "diagonal" in fix else 0)
    return torch.linalg.pinv(matrix) if fix == "pinv" else torch.linalg.inv(matrix)


@cured_by(".float()", says="an overflow in sum")
def mean_in_float16(fix):
    errors = (leaf(300.0) * torch.ones(300)).half()
    return (errors.float() if fix else errors).sum() / 300


@cured_by("logsigmoid(-x)", "binary_cross_entropy_with_logits", says="the log of zero")
def log_of_one_minus_sigmoid(fix):
    x = leaf(30.0)
    if "entropy" in fix:
        return F.binary_cross_entropy_with_logits(x, torch.zeros(1))
    return F.logsigmoid(-x) if fix else torch.log(1 - torch.sigmoid(x))
