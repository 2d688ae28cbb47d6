"""A callback for Hugging Face's Trainer."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch
import transformers

from slurm_hooks.job.fedgraph import Monitor
from slurm_hooks.job.training_loop import TrainingLoop


class TrainerCallback(transformers.TrainerCallback):  # type: ignore[misc]
    """Records the phases `data-wait`, `step`, `forward` and `checkpoint`, and numbers each step and checkpoint."""

    def __init__(self, monitor: Monitor | None = None) -> None:
        self._loop = TrainingLoop(monitor)
        self._hooks: list[Any] = []

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._loop.set_rank(args.process_index, args.world_size)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._loop.enter("data-wait")

    def on_step_begin(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        self._loop.finish("data-wait")
        self._loop.enter("step")
        if args.world_size > 1:  # else it may be DataParallel, which calls the model from several threads
            self._hook(model)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._unhook()  # before other callbacks save or copy the model

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._unhook()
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

    def _hook(self, model: Any) -> None:
        """Trainer calls nothing between the forward and the backward pass."""
        self._unhook()
        with suppress(AttributeError, RuntimeError):  # torch is older than 2.3, or TorchScript takes no hooks
            self._is_compiling = torch.compiler.is_compiling
            self._hooks.append(model.register_forward_pre_hook(self._before_forward))
            self._hooks.append(model.register_forward_hook(self._after_forward))

    def _unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _before_forward(self, *_: Any) -> None:
        if not self._is_compiling():  # a phase would break the graph
            self._loop.enter_forward()

    def _after_forward(self, *_: Any) -> None:
        if not self._is_compiling():
            self._loop.finish_forward()
