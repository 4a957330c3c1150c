"""Finds models that run in the wrong mode, from calls of `train` and `eval` and from the log."""

import collections
import inspect
import weakref
from dataclasses import dataclass, field
from types import GeneratorType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.dropout import _DropoutNd

from torchblame._extension import C
from torchblame._introspect import mode_calls
from torchblame._introspect.modules import class_names, state_of, with_descendants
from torchblame._runtime import found
from torchblame._runtime.found import Found, Step

_STEPS_IN_EVAL, _STEPS_TO_FORGET = 4, 16
_LOOKS_AT_LINE = 3  # A program may switch in every step, and is then not examined each time.
_MAX_KNOWN = 256
_PASSES_OF_SAMPLING = 4  # A validation may go through the training, validation and test data.


class _Parts(NamedTuple):
    """What is needed of a model, which may be gone by the end of a scope."""

    modules: set[int]
    methods: tuple[str, ...]  # The names of their methods begin with one of these.
    storages: list[int]


@dataclass
class _Switch:
    """The latest call that has changed the mode of a model."""

    model: "weakref.ref[nn.Module]"
    site: C.Site
    is_to_training: bool
    earlier: C.Site | None  # The model was put into the other mode there.
    is_open: bool = True  # It may yet turn out to be a fault.
    parts: _Parts | None = None  # This is set if the passes in that mode are to be examined.
    own_steps: int = 0
    other_steps: int = 0  # Optimizers of other models have taken these since its own last stepped.


@dataclass
class _Undoing:
    """What has happened since one line undid an `eval`, with no optimizer step between."""

    found: Found | None = None
    calls: int = 0
    passes_by_dataset: collections.Counter[int] = field(default_factory=collections.Counter)
    latest_pass: "weakref.ref[GeneratorType[Any, Any, Any]] | None" = None

    def count_pass(self, dataset: int, batches: object) -> None:
        """A loader with workers begins a pass, and drops it unread for a second one."""
        earlier = self.latest_pass and self.latest_pass()
        if not earlier or inspect.getgeneratorstate(earlier) != inspect.GEN_CREATED:
            self.passes_by_dataset[dataset] += 1
        self.latest_pass = weakref.ref(batches) if inspect.isgenerator(batches) else None

    def is_sampling(self) -> bool:
        return max([self.calls, *self.passes_by_dataset.values()]) >= _PASSES_OF_SAMPLING


_switches: dict[int, _Switch] = {}
_undoings: dict[int, _Undoing] = {}
_looks = collections.Counter[int]()


def _finding(form: str, **facts: object) -> dict[str, object]:
    return {"code": "wrong_mode", "form": form, **facts}


def _is_all_in(modules: list[nn.Module], is_training: bool) -> bool:
    return all(vars(each).get("training") is is_training for each in modules)


def _kind_with_mode(modules: list[nn.Module]) -> str | None:
    for each in modules:
        has_dropout = isinstance(each, _DropoutNd) and each.p > 0
        if has_dropout or (isinstance(each, _NormBase) and each.track_running_stats):
            return type(each).__name__
    return None


def _storages_of(model: nn.Module) -> list[int]:
    return [C.storage_id(each) for each in state_of([model])[0] if isinstance(each, Tensor)]


def _parts_if_due(model: nn.Module, site: C.Site) -> _Parts | None:
    _looks[key := site.line_key()] += 1
    if _looks[key] > _LOOKS_AT_LINE:
        return None
    modules = with_descendants([model])
    methods = tuple({name + "." for each in modules for name in class_names(each)})
    return _Parts(set(map(id, modules)), methods, _storages_of(model))


def _look_for_dropout(switch: _Switch, parts: _Parts, dropouts: list[C.Site]) -> None:
    for site in dropouts:
        frame = mode_calls.line_of(site)
        is_models = frame and frame.function.startswith(parts.methods)
        if frame and is_models and (argument := mode_calls.neglected_argument(frame)):
            found.add(Found(_finding("dropout_in_eval", op=argument), site, switch.site))


def _close(switch: _Switch, is_followed_by_eval: bool = False) -> bool:
    """Examines what has run in a mode that now ends. The result is true if that may be anything."""
    model, parts = switch.model(), switch.parts if switch.is_open else None
    switch.is_open, switch.parts = False, None
    if parts is None:
        return True
    has_run, is_validation, is_whole, dropouts = C.inference_since(switch.site, parts.storages)
    if not switch.is_to_training and (
        model is None or _is_all_in(with_descendants([model]), False)
    ):
        _look_for_dropout(switch, parts, dropouts)
    elif switch.is_to_training and is_validation and switch.earlier:
        undoing = _undoings.get(switch.site.line_key())
        is_meant = mode_calls.is_chosen(switch.site, switch.earlier) or (
            is_followed_by_eval and mode_calls.is_taken_back(switch.site, C.Site())
        )
        # Of passes that the log has forgotten, only a loader tells whether they were repeats.
        if undoing and not is_meant and (is_whole or undoing.passes_by_dataset):
            undoing.found = Found(_finding("eval_undone"), switch.site, switch.earlier)
    return has_run


def _count_undoing(line: int, is_seen: bool) -> None:
    """A line's later calls are not examined, and are taken to do as its first did."""
    if line in _undoings or (is_seen and len(_undoings) < _MAX_KNOWN):
        _undoings.setdefault(line, _Undoing()).calls += 1


def note_call(model: nn.Module, is_to_training: bool, is_programs_own: bool) -> None:
    """The program is about to call `train` or `eval` on a model."""
    earlier = _switches.get(id(model))
    earlier = earlier if earlier and earlier.model() is model else None
    if vars(model).get("training") is is_to_training:
        if earlier and earlier.is_to_training and earlier.is_open:
            _close(earlier)
        return
    has_run = _close(earlier, is_followed_by_eval=not is_to_training) if earlier else True
    for outer in list(_switches.values()):
        if outer.parts and id(model) in outer.parts.modules:
            outer.parts = None  # A part of that model is given a mode of its own.
    if len(_switches) + len(_looks) > _MAX_KNOWN:
        _switches.clear()
        _looks.clear()
    switch = _Switch(
        weakref.ref(model), C.Site(), is_to_training, earlier.site if earlier else None
    )
    # A model that is loaded is put into one mode and then into the other, before any training.
    is_undoing = not has_run and is_programs_own and C.backward_calls() > 0
    switch.is_open = is_undoing or not is_to_training
    _switches[id(model)] = switch
    if is_to_training and (is_undoing or _undoings):
        _count_undoing(switch.site.line_key(), is_undoing)
    if switch.is_open:
        switch.parts = _parts_if_due(model, switch.site)
        C.set_suspicion(True)


def note_loader_pass(batch_sampler: object, batches: object) -> None:
    for undoing in list(_undoings.values()):
        sampler = getattr(batch_sampler, "sampler", None)
        undoing.count_pass(id(getattr(sampler, "data_source", sampler)), batches)


def _see_step(switch: _Switch, model: nn.Module, step: Step) -> None:
    weights = _storages_of(model)
    if switch.is_to_training or step.storages.isdisjoint(weights):
        switch.other_steps += 1
        if switch.is_to_training or switch.other_steps >= _STEPS_TO_FORGET:
            switch.is_open = False
        return
    switch.own_steps, switch.other_steps = switch.own_steps + 1, 0
    if switch.own_steps == 1:
        began_training = switch.earlier.tick if switch.earlier else 0
        was_trained = began_training < step.stepped_at < switch.site.tick
        switch.is_open = was_trained and C.inference_since(switch.site, weights)[0]
    elif switch.own_steps == _STEPS_IN_EVAL:
        switch.is_open, modules = False, with_descendants([model])
        if _is_all_in(modules, False) and (kind := _kind_with_mode(modules)):
            facts = _finding("left_in_eval", steps=_STEPS_IN_EVAL, holder_type=kind)
            found.add(Found(facts, switch.site, C.Site()))


def examine(step: Step | None) -> bool:
    """There is no step as a scope ends. The result is true while a suspicion is left."""
    for switch in [each for each in list(_switches.values()) if each.is_open]:
        if step is None or (model := switch.model()) is None:
            _close(switch)
        else:
            _see_step(switch, model, step)
    while _undoings:
        _, undoing = _undoings.popitem()
        if undoing.found and not undoing.is_sampling():
            found.add(undoing.found)
    return any(each.is_open for each in list(_switches.values()))
