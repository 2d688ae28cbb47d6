"""What the ready-made callbacks share: a training loop that is in one phase at a time."""

from __future__ import annotations

from typing import Literal

from slurm_hooks.job.context import run_context
from slurm_hooks.job.fedgraph import Monitor
from slurm_hooks.job.phases import Phase
from slurm_hooks.job.samples import log_event

Stage = Literal["data-wait", "step", "checkpoint"]


class TrainingLoop:
    def __init__(self, monitor: Monitor | None) -> None:
        self.monitor = monitor or Monitor()
        self._phase: Phase | None = None
        self._forward: Phase | None = None  # inside a step

    def __getstate__(self) -> dict[str, object]:
        """Frameworks pickle their callbacks for spawned workers."""
        return {**vars(self), "_phase": None, "_forward": None}

    def set_rank(self, rank: int, world_size: int) -> None:
        """Take the framework's word for the rank. One that starts its own processes sets no variable for it."""
        if world_size > 1:
            run_context().update({"rank": rank, "world-size": world_size})

    def is_in(self, stage: Stage) -> bool:
        return self._phase is not None and self._phase.name == stage

    def enter(self, stage: Stage | None) -> None:
        """Begin a phase. One that is still open has turned out to be something else, and is not recorded."""
        for phase in filter(None, (self._forward, self._phase)):
            self.monitor.discard(phase)
        self._forward = None
        self._phase = self.monitor.start(stage) if stage else None

    def finish(self, stage: Stage, step: int | None = None) -> None:
        """End this phase, if it is the open one. With a `step`, also write a sample of that name."""
        if self.is_in(stage):
            self.monitor.stop(stage)
            self._phase = None
        if step is not None:
            log_event(stage, step=step)

    def enter_forward(self) -> None:
        """The all-reduce makes all ranks' steps alike, so only this phase shows which rank computes slowly."""
        if self.is_in("step") and not self._forward:
            self._forward = self.monitor.start("forward", self._phase)

    def finish_forward(self, error: BaseException | None = None) -> None:
        if self._forward:
            self.monitor.stop("forward", error)
            self._forward = None

    def fail(self, error: BaseException) -> None:
        self.finish_forward(error)
        if self._phase:
            self.monitor.stop(self._phase.name, error)
            self._phase = None
