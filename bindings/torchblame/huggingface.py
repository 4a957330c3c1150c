"""For Hugging Face's ``Trainer``."""

import functools as _functools
import inspect as _inspect
import warnings as _warnings
from typing import Any as _Any

import transformers as _transformers

from torchblame._api.step import step as _step

__all__ = ["StepCallback"]


def _calling_trainer() -> _Any:
    frame = _inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_qualname.startswith("Trainer."):
            return frame.f_locals.get("self")
        frame = frame.f_back
    return None


class StepCallback(_transformers.TrainerCallback):
    """Runs each training step in `torchblame.step`, with the Trainer's global step and batch."""

    def on_train_begin(self, *_: _Any, **__: _Any) -> None:
        # Callbacks see neither the batch nor an exception, nor even the trainer.
        trainer = _calling_trainer()
        original = getattr(trainer, "training_step", None)
        if original is None:
            _warnings.warn(
                "this transformers has no Trainer.training_step, so reports lack step and batch",
                RuntimeWarning,
                stacklevel=2,
            )
        elif not hasattr(original, "supplies_step"):

            @_functools.wraps(original)
            def training_step(
                model: _Any, inputs: object, *args: object, **kwargs: object
            ) -> object:
                with _step(model, trainer.state.global_step, inputs):
                    return original(model, inputs, *args, **kwargs)

            vars(training_step)["supplies_step"] = True
            trainer.training_step = training_step
