"""A callback for Hugging Face's Trainer."""

from __future__ import annotations

from typing import Any

import transformers

from slurm_hooks.job.fedgraph import Monitor
from slurm_hooks.job.training_loop import TrainingLoop


class TrainerCallback(transformers.TrainerCallback):  # type: ignore[misc]
    """Records the phases `data-wait`, `step`, `forward` and `checkpoint`, and numbers each step and checkpoint."""

    def __init__(self, monitor: Monitor | None = None) -> None:
        self._loop = TrainingLoop(monitor)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._loop.set_rank(args.process_index, args.world_size)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._loop.enter("data-wait")

    def on_step_begin(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        self._loop.begin_step(model)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._loop.finish("step", state.global_step)
        self._loop.enter(None if control.should_evaluate else "checkpoint" if control.should_save else "data-wait")

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._loop.enter("checkpoint" if control.should_save and not control.should_evaluate else None)

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._loop.enter("checkpoint" if control.should_save else None)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._loop.finish("checkpoint", state.global_step)
        self._loop.enter("data-wait")

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._loop.enter(None)
