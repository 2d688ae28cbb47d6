"""Measure a job's phases."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Callable, Literal, Union

from slurm_hooks.job import sinks, usage
from slurm_hooks.model.spool import MAX_NAME, OPEN_PHASES, PHASE, PHASE_FIGURES, Figure, Figures

# A phase's figures over all of its repeats. A figure that was never measured is missing.
Total = dict[Union[Figure, Literal["count", "first-start", "last-end"]], float]
_SAMPLE_SECONDS = 0.1
_MAX_EXCEPTION_TEXT = 500
_MAX_REPORTED_OPEN = 16
_PEAKS: dict[Figure, Callable[[], int | None]] = {
    "peak-host-bytes": usage.host_bytes,
    "peak-gpu-bytes": usage.gpu_bytes,
}
_nesting: ContextVar[tuple[Phase, ...]] = ContextVar("phases", default=())  # by thread and by asyncio task


class Phase:
    """One run of a named part of a job, and what has been measured of it so far."""

    def __init__(self, name: str, parent: Phase | None) -> None:
        self.name = name
        self.parent = parent
        self.started_at = time.time()
        self.clock = time.perf_counter()
        self.counters: dict[Figure, int | None] = {}  # their values when the phase began
        self.figures: Figures = {
            "peak-host-bytes": None,
            "peak-gpu-bytes": None,
            "declared-sent-bytes": None,
            "declared-received-bytes": None,
        }

    def declare(self, sent_bytes: float = 0, received_bytes: float = 0) -> None:
        """Add to the expected traffic of this phase and of the phases that enclose it."""
        try:
            amounts: dict[Figure, int] = {
                "declared-sent-bytes": round(float(sent_bytes)),
                "declared-received-bytes": round(float(received_bytes)),
            }
        except Exception as error:
            sinks.complain("Declared traffic must be a number of bytes", error)
            return
        for figure, amount in amounts.items():
            self.figures[figure] = (self.figures[figure] or 0) + amount
        if self.parent:
            self.parent.declare(sent_bytes, received_bytes)

    def note_peak(self, figure: Figure, value: float | None) -> None:
        if value is not None:
            self.figures[figure] = max(self.figures[figure] or 0, value)


class _OpenPhases:
    """This process's open phases. Each change is written to the spool, so that a killed phase leaves a record too."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        atexit.register(self._at_exit)

    def _reset(self) -> None:
        self._process = os.urandom(6).hex()  # a pid is not unique among containers
        self._meters: dict[Phase, PhaseMeter] = {}
        self._lock = threading.RLock()  # so that the last record written is the current state

    def add(self, phase: Phase, meter: PhaseMeter) -> None:
        with self._lock:
            self._meters[phase] = meter
            self._write_to_spool()

    def remove(self, phase: Phase) -> None:
        with self._lock:
            if self._meters.pop(phase, None):
                self._write_to_spool()

    def _write_to_spool(self) -> None:
        phases = [
            {"name": phase.name, "parent": phase.parent and phase.parent.name, "time": phase.started_at}
            for phase in list(self._meters)[:_MAX_REPORTED_OPEN]
        ]
        sinks.write_to_hooks(OPEN_PHASES, {"process": self._process, "phases": phases})

    def _at_exit(self) -> None:
        """Close the phases that are still open, as those begun without `with` can be.

        After an uncaught exception they are recorded as failed. After a normal exit they are dropped, so that the
        hooks do not report them as killed.
        """
        uncaught = getattr(sys, "last_value", None)
        for phase, meter in reversed(list(self._meters.items())):
            if uncaught:
                meter._end(phase, _exception_text(uncaught))
            else:
                self.remove(phase)


_open_phases = _OpenPhases()


def _exception_text(error: BaseException) -> str:
    try:
        text = str(error)
    except Exception:
        text = ""
    return (type(error).__name__ + (f": {text}" if text else ""))[:_MAX_EXCEPTION_TEXT]


class PhaseMeter:
    """Measures phases, and keeps one total for each name, so that its memory does not grow with repeats."""

    def __init__(self) -> None:
        self.totals: dict[str, Total] = {}
        self._open: list[Phase] = []
        self._samplers: dict[Figure, threading.Thread] = {}
        self._efa: usage.EfaMeter | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the totals but not the open phases, for a checkpoint or a spawned worker."""
        return {**vars(self), "_open": [], "_samplers": {}}

    @contextmanager
    def phase(self, name: str) -> Iterator[Phase]:
        """Measure a block, and write a `job-phase` record when it ends. Phases can repeat and nest."""
        phase = self.start(name)
        _nesting.set((*_nesting.get(), phase))
        exception = None
        try:
            yield phase
        except BaseException as error:
            if bool(error.code) if isinstance(error, SystemExit) else not isinstance(error, GeneratorExit):
                exception = _exception_text(error)
            raise
        finally:
            _nesting.set(tuple(other for other in _nesting.get() if other is not phase))
            self._end(phase, exception)

    def start(self, name: str, parent: Phase | None = None) -> Phase:
        """Begin a phase that `stop` ends, for a framework's callbacks, where `with` cannot be used."""
        enclosing = (outer for outer in reversed(_nesting.get()) if outer in self._open)
        return self._begin(name, parent or next(enclosing, None))

    def stop(self, name: str, error: BaseException | None = None) -> None:
        """End the latest open phase of this name. With an `error`, it has failed."""
        if phase := next((phase for phase in reversed(self._open) if phase.name == str(name)[:MAX_NAME]), None):
            self._end(phase, None if error is None else _exception_text(error))
        else:
            sinks.complain("A stop is ignored", ValueError(f"the phase {name!r} is not open"))

    def _begin(self, name: str, parent: Phase | None) -> Phase:
        phase = Phase(str(name)[:MAX_NAME], parent)
        self._open.append(phase)
        try:
            _open_phases.add(phase, self)
            phase.counters = self._counters(reuse=True)  # the last phase may just have ended
            for figure in _PEAKS:
                if figure not in self._samplers or not self._samplers[figure].is_alive():
                    self._samplers[figure] = threading.Thread(target=self._sample, args=(figure,), daemon=True)
                    self._samplers[figure].start()
        except Exception as error:
            sinks.complain("Cannot measure a phase", error)
        phase.clock = time.perf_counter()
        return phase

    def _end(self, phase: Phase, exception: str | None = None) -> None:
        if phase not in self._open:  # it was ended at exit, and now its generator is closed
            return
        phase.figures["seconds"] = time.perf_counter() - phase.clock
        try:
            self.discard(phase)
            phase.note_peak("peak-host-bytes", usage.own_bytes())  # the phase may have ended before the first sample
            for figure, now in self._counters().items():
                before = phase.counters.get(figure)
                phase.figures[figure] = None if now is None or before is None or now < before else now - before
            if phase.parent:
                for figure in _PEAKS:
                    phase.parent.note_peak(figure, phase.figures[figure])
            self._add_to_totals(phase)
            parent = phase.parent.name if phase.parent else None
            failed = exception is not None
            sinks.emit(PHASE, phase.name, {"parent": parent, "failed": failed, "exception": exception, **phase.figures})
        except Exception as error:
            sinks.complain("Cannot measure a phase", error)

    def discard(self, phase: Phase) -> None:
        """Close a phase without recording it."""
        if phase in self._open:
            self._open.remove(phase)
        _open_phases.remove(phase)

    def _counters(self, reuse: bool = False) -> dict[Figure, int | None]:
        self._efa = self._efa or usage.EfaMeter()
        return {"network-sent-bytes": usage.network_sent_bytes(), "efa-sent-bytes": self._efa.sent_bytes(reuse)}

    def _sample(self, figure: Figure) -> None:
        """Sample one peak until no phase has been open for a while.

        Each peak has its own thread, so that a stuck GPU driver does not stop the sampling of host memory.
        """
        idle_samples = 0
        while idle_samples < 50:
            phases, started = list(self._open), time.monotonic()
            idle_samples = 0 if phases else idle_samples + 1
            try:
                value = _PEAKS[figure]() if phases else None
            except Exception as error:
                sinks.complain(f"Cannot sample {figure}", error)
                value = None
            for phase in phases:
                phase.note_peak(figure, value)
            # A large job is slow to measure, so sample it less often.
            time.sleep(min(max(_SAMPLE_SECONDS, 20 * (time.monotonic() - started)), 5))

    def _add_to_totals(self, phase: Phase) -> None:
        total = self.totals.setdefault(phase.name, {"count": 0, "first-start": phase.started_at})
        total["count"] += 1
        total["last-end"] = time.time()
        for figure in PHASE_FIGURES:
            if (value := phase.figures.get(figure)) is not None:
                so_far = total.get(figure, 0)
                total[figure] = max(so_far, value) if figure in _PEAKS else so_far + value
