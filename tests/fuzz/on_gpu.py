"""Moves a program to a GPU, and keeps each of its lines where it is."""

import re
from dataclasses import replace

FACTORIES = (
    "zeros ones empty full eye arange tensor as_tensor scalar_tensor rand randn randint randperm"
)
# Loaders stay on the CPU, as they do in real programs.
ON_THE_HOST = ("def batches(", "class Rows(", "def collate(")
# An assert on the card leaves no context to read values from. `tests/gpu` has those faults.
ASSERTS = re.compile(r"x\[torch.full\(\(N,\), N\)\]|out of range|an index that NumPy has written")
# The gradient of attention over several blocks of keys is summed in no fixed order.
VARIES = re.compile(r"96, 96, 96\n.*scaled_dot_product_attention", re.S)
REPLACEMENTS = {
    rf"(?<![\w.])torch\.({FACTORIES.replace(' ', '|')})\(": r"gpu.\1(",
    r"torch\.from_numpy\(": "gpu.as_tensor(",
    r"torch\.Generator\(\)": 'torch.Generator("cuda")',
    r"torch\.get_rng_state\(\)": "torch.get_rng_state(), torch.cuda.get_rng_state()",
    r"\.numpy\(\)": ".cpu().numpy()",
    r"np\.asarray\((.*)\)": r"np.asarray(\1.cpu())",
    r'"cpu"': '"cuda"',
    r"(net\.\w+ = (?:nn\.[A-Z]|nn\.utils|Experts)(?!uffer)[^#\n]*\)|critic = nn.*\))": r"\1.cuda()",
    r"\[nn\.Linear\(N, N\), nn\.Linear\(N, N\)\]": "[nn.Linear(N, N).cuda() for _ in range(2)]",
    r"LayerNorm, N\)": 'LayerNorm, N, device="cuda")',
    # A finding that reads copies of a GPU's tensors comes one step later.
    r"for step in range\(17\)": "for step in range(18)",
    r"Net\(\)": "Net().cuda()",
    r"next\(source\)": "moved(next(source))",
    r"indices in loader": "indices in map(moved, loader)",
}
HELPERS = f"""import functools
import types

gpu = types.SimpleNamespace()
for name in {FACTORIES.split()}:
    setattr(gpu, name, functools.partial(getattr(torch, name), device="cuda"))


def moved(batch):
    return [each.cuda() for each in batch]"""


def _moved_piece(piece):
    if not piece.startswith(ON_THE_HOST):
        for pattern, replacement in REPLACEMENTS.items():
            piece = re.sub(pattern, replacement, piece)
    return piece


def on_gpu(program):
    """The result is None for a program that would kill its context, or differ between runs."""
    if program is None or ASSERTS.search(program.source) or VARIES.search(program.source):
        return None
    *pieces, ending = map(_moved_piece, program.source.split("\n\n\n"))
    return replace(program, source="\n\n\n".join([*pieces, HELPERS, ending]))
