"""What the ready-made callbacks share: a training loop that is in one phase at a time."""

from __future__ import annotations

from contextlib import ExitStack, suppress
from typing import Any, Literal

import torch

from slurm_hooks.job.context import run_context
from slurm_hooks.job.fedgraph import Monitor
from slurm_hooks.job.phases import Phase
from slurm_hooks.job.samples import log_event

Stage = Literal["data-wait", "step", "checkpoint"]


class TrainingLoop:
    def __init__(self, monitor: Monitor | None) -> None:
        self.monitor = monitor or Monitor()
        self._has_peers = False
        self._phase: Phase | None = None
        self._forward: _ForwardTimer | None = None

    def __getstate__(self) -> dict[str, object]:
        """Frameworks pickle their callbacks for spawned workers."""
        return {**vars(self), "_phase": None, "_forward": None}

    def set_rank(self, rank: int, world_size: int) -> None:
        """Take the framework's word for the rank. One that starts its own processes sets no variable for it."""
        self._has_peers = world_size > 1
        if self._has_peers:
            run_context().update({"rank": rank, "world-size": world_size})

    def is_in(self, stage: Stage) -> bool:
        return self._phase is not None and self._phase.name == stage

    def enter(self, stage: Stage | None) -> None:
        """Begin a phase. One that is still open has turned out to be something else, and is not recorded."""
        self._leave_the_model()
        if self._phase:
            self.monitor.discard(self._phase)
        self._phase = self.monitor.start(stage) if stage else None

    def begin_step(self, model: Any) -> None:
        self.finish("data-wait")
        self.enter("step")
        if self._has_peers:
            self._forward = _ForwardTimer(model, self.monitor, self._phase)

    def finish(self, stage: Stage, step: int | None = None) -> None:
        """End this phase, if it is the open one. With a `step`, also write a sample of that name."""
        if self.is_in(stage):
            self._leave_the_model()
            self.monitor.stop(stage)
            self._phase = None
        if step is not None:
            log_event(stage, step=step)

    def fail(self, error: BaseException) -> None:
        self._leave_the_model(error)
        if self._phase:
            self.monitor.stop(self._phase.name, error)
            self._phase = None

    def _leave_the_model(self, error: BaseException | None = None) -> None:
        if self._forward:
            self._forward.close(error)
            self._forward = None


class _ForwardTimer:
    """Makes a phase of each call of a model. The all-reduce makes all ranks' steps alike, but not their forward passes.

    It lasts for one step, so that a model which is pickled or copied between steps holds nothing of ours.
    """

    def __init__(self, model: Any, monitor: Monitor, step: Phase | None) -> None:
        self._monitor, self._step = monitor, step
        self._phase: Phase | None = None
        self._depth = 0  # Lightning's wrapper calls the model, and then its `training_step` does
        self._hooks = ExitStack()
        with suppress(AttributeError, RuntimeError):  # torch is older than 2.3, or TorchScript takes no hooks
            self._is_compiling = torch.compiler.is_compiling
            self._hooks.enter_context(model.register_forward_pre_hook(self._before))
            self._hooks.enter_context(model.register_forward_hook(self._after))

    def _before(self, *_: object) -> None:
        if not self._is_compiling():  # a phase would break the graph
            self._depth += 1
            self._phase = self._phase or self._monitor.start("forward", self._step)

    def _after(self, *_: object) -> None:
        if not self._is_compiling() and self._phase:
            self._depth -= 1
            if not self._depth:
                self._monitor.stop("forward")
                self._phase = None

    def close(self, error: BaseException | None) -> None:
        self._hooks.close()
        if self._phase and error:
            self._monitor.stop("forward", error)
        elif self._phase:
            self._monitor.discard(self._phase)
