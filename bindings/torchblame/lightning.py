"""For Lightning's ``Trainer``."""

import importlib.util as _util
import sys as _sys
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from torchblame._api.step import step as _step

# The two packages are copies of each other, and each refuses the other's callbacks.
if (
    _TYPE_CHECKING
    or "lightning.pytorch" in _sys.modules
    or ("pytorch_lightning" not in _sys.modules and _util.find_spec("lightning"))
):
    from lightning.pytorch import Callback as _Callback
else:
    from pytorch_lightning import Callback as _Callback  # type: ignore[assignment]

__all__ = ["StepCallback"]


class StepCallback(_Callback):
    """Runs each batch in `torchblame.step`, with the Trainer's global step and the batch."""

    _open: _step | None = None

    def _enter(self, trainer: _Any, module: _Any, batch: object, *_: _Any, **__: _Any) -> None:
        self._leave()  # A batch that is skipped gets no end.
        self._open = _step(module, trainer.global_step, batch).__enter__()

    def _leave(self, *_: _Any, error: BaseException | None = None, **__: _Any) -> None:
        current, self._open = self._open, None
        if current is not None:
            current.__exit__(None, error, None)

    on_train_batch_start = on_validation_batch_start = on_test_batch_start = _enter  # type: ignore[assignment]
    on_predict_batch_start = _enter  # type: ignore[assignment]
    on_predict_batch_end = _leave
    on_train_batch_end = on_validation_batch_end = on_test_batch_end = on_train_epoch_end = _leave

    def on_exception(self, trainer: _Any, pl_module: _Any, exception: BaseException) -> None:
        self._leave(error=exception)
