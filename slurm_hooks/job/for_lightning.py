"""A callback for Lightning, under either of its packages' names."""

from __future__ import annotations

import sys
from functools import partial
from typing import Any, Callable

from slurm_hooks.job.fedgraph import Monitor
from slurm_hooks.job.training_loop import Stage, TrainingLoop

if "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules:
    from pytorch_lightning import Callback
else:
    from lightning.pytorch import Callback


class LightningCallback(Callback):  # type: ignore[misc]
    """Records the phases `data-wait`, `step`, `forward` and `checkpoint`, and numbers each step and checkpoint."""

    def __init__(self, monitor: Monitor | None = None) -> None:
        self._loop = TrainingLoop(monitor)
        self._saved_step = 0
        self._profiler: Any = None

    def setup(self, trainer: Any, *_: Any, **__: Any) -> None:
        self._loop.set_rank(trainer.global_rank, trainer.world_size)

    def on_train_start(self, trainer: Any, *_: Any) -> None:
        """Ranks wait for each other before each fetch, and Lightning tells only its profiler when the fetch begins."""
        self._profiler = trainer.profiler
        self._profiler.start = partial(self._on_profiled_action, self._profiler.start)

    def _on_profiled_action(self, start: Callable[[str], None], action: str) -> None:
        if action.endswith("train_dataloader_next") and not self._loop.is_in("step"):
            self._enter("data-wait")
        start(action)

    def on_train_epoch_start(self, *_: Any) -> None:
        self._enter("data-wait")

    def on_train_batch_start(self, *_: Any) -> None:
        self._loop.finish("data-wait")
        self._enter("step")
        self._loop.enter_forward()

    def on_before_backward(self, *_: Any) -> None:
        self._loop.finish_forward()

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        self._loop.finish("step", trainer.global_step)
        self._enter("data-wait")

    def on_validation_start(self, *_: Any) -> None:
        self._enter(None)

    def on_train_end(self, *_: Any) -> None:
        self._enter(None)
        self._release_the_profiler()

    def teardown(self, *_: Any, **__: Any) -> None:
        self._enter(None)

    def on_save_checkpoint(self, trainer: Any, *_: Any) -> None:
        if not self._loop.is_in("step"):  # else a signal's handler is saving
            self._enter("checkpoint")
            self._saved_step = trainer.global_step

    def on_exception(self, _trainer: Any, _module: Any, exception: BaseException) -> None:
        self._loop.fail(exception)
        self._release_the_profiler()

    def _release_the_profiler(self) -> None:
        if self._profiler:
            vars(self._profiler).pop("start", None)
            self._profiler = None

    def _enter(self, stage: Stage | None) -> None:
        """Lightning calls nothing when a checkpoint has been written, so that ends at whatever comes next."""
        if self._loop.is_in("checkpoint"):
            self._loop.finish("checkpoint", self._saved_step)
        self._loop.enter(stage)
