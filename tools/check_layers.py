"""Fails unless the C++ keeps to its layers, has no cycle, and gives each global one owner."""

import graphlib
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

# From the bottom to the top. A folder may include only itself and the folders before it.
LAYERS = [
    "include/torchblame",
    "exceptions/report",
    "exceptions/rules",
    "exceptions/wording",
    "anomaly/base",
    "anomaly/stacks",
    "anomaly/tensors",
    "anomaly/ops",
    "anomaly/record",
    "anomaly/graph",
    "anomaly/nonfinite",
    "anomaly/observer",
    "anomaly/stall",
    "anomaly/death",
    "anomaly/explain",
    "anomaly/findings",
    "anomaly/alarms",
    "anomaly/session",
    "cuda_assert/kernels",
    "cuda_assert/driver",
    "cuda_assert/checks",
    "cuda_assert/runtime",
    "bindings/viewer",
    "bindings/deaths",
    "bindings/cpython",
    "bindings/module",
]
# These folders are parts of their parents, and share their layers.
PARTS = ("anomaly/nonfinite/deferred",)
# The rest of the code reaches this folder only through `Accelerator`.
SEALED = "cuda_assert/runtime"
TORCH_FREE = ("exceptions", "bindings/viewer", "bindings/deaths")
STATE_TABLE = "docs/state.md"

_INCLUDE = re.compile(r'^#include ([<"])(.+)[>"]', re.MULTILINE)
_STATE = re.compile(r"\b(?:Locked|ThreadLocked|per_thread)<(\w\w+)>(?:\(| \w+;)")

Sources = dict[Path, str]


def _read_sources(root: Path) -> Sources:
    tops = {layer.partition("/")[0] for layer in LAYERS}
    paths = (path for top in tops for path in (root / top).rglob("*"))
    return {
        path.relative_to(root): path.read_text(encoding="utf-8")
        for path in sorted(paths)
        if path.suffix in (".h", ".cpp", ".cu", ".cuh")
    }


def _own_includes(text: str) -> Iterator[Path]:
    for quote, name in _INCLUDE.findall(text):
        if quote == '"':
            yield Path("include", name) if name.startswith("torchblame/") else Path(name)


def _layer_of(path: Path) -> str:
    return (path.parents[1] if path.parent.as_posix() in PARTS else path.parent).as_posix()


def _layer_faults(sources: Sources) -> Iterator[str]:
    for path, text in sources.items():
        layer = _layer_of(path)
        if layer not in LAYERS:
            yield f"{path}: its folder is not among the layers in tools/check_layers.py"
            continue
        for included in _own_includes(text):
            other = _layer_of(included)
            if other not in LAYERS[: LAYERS.index(layer) + 1]:
                yield f"{path}: includes {included}, which is in no lower layer"
            elif other == SEALED != layer:
                yield f"{path}: includes {included}, which only Accelerator may reach"
        for _, name in _INCLUDE.findall(text):
            if name.startswith(("Python.h", "pybind11/")) and not layer.startswith("bindings"):
                yield f"{path}: includes {name}, but only bindings may know Python"
            if name.startswith(("ATen/", "c10/", "torch/")) and layer.startswith(TORCH_FREE):
                yield f"{path}: includes {name}, but reports must need no torch"


def _cycle_faults(sources: Sources) -> Iterator[str]:
    uses: dict[Path, set[Path]] = defaultdict(set)
    for path, text in sources.items():
        unit = path.with_suffix("")  # A header and its source file count as one.
        uses[unit] |= {each.with_suffix("") for each in _own_includes(text)} - {unit}
    try:
        graphlib.TopologicalSorter(uses).prepare()
    except graphlib.CycleError as error:
        yield "these use each other: " + " > ".join(map(str, reversed(error.args[1])))


def _state_faults(sources: Sources, table: str) -> Iterator[str]:
    owners: dict[str, set[str]] = defaultdict(set)
    for path, text in sources.items():
        for name in _STATE.findall(text):
            owners[name].add(str(path.with_suffix("")))
        if re.search(r"^extern (?!const )(?!\"C\")", text, re.MULTILINE):
            yield f"{path}: shares a variable, which only its owner's functions may reach"
    for name, units in owners.items():
        if len(units) > 1:
            yield f"{name} has several owners: {', '.join(sorted(units))}"
        if f"`{name}`" not in table:
            yield f"{name} is missing from the table of state in {STATE_TABLE}"


def faults_in(root: Path) -> list[str]:
    sources = _read_sources(root)
    table = (root / STATE_TABLE).read_text(encoding="utf-8")
    return [*_layer_faults(sources), *_cycle_faults(sources), *_state_faults(sources, table)]


if __name__ == "__main__":
    sys.exit("\n".join(faults_in(Path.cwd())) or None)
