"""How far each rank of a job had got by its own records, and which ranks the others were waiting for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from slurm_hooks.ledger.job_summaries import STEP, OwnRecords, ranks_in


class Position(NamedTuple):
    rank: int | None
    node: str
    step: int | None  # that of its last sample with a `step`, or else how many `step` phases it has ended
    numbered_step: int | None  # from its sample named `step`; only this is exact, since a full spool drops phases
    phase: str | None  # the innermost that was open
    time: float  # of its last record


def positions_in(own: OwnRecords, node: str) -> list[Position]:
    return [_position(own, node, rank) for rank in sorted(ranks_in(own), key=lambda rank: rank or 0)]


def _position(own: OwnRecords, node: str, rank: int | None) -> Position:
    samples = sorted((one for one in own["samples"] if one["rank"] == rank), key=lambda one: one["time"])
    phases = [phase for phase in own["phases"] if phase["rank"] == rank]
    stopped = [phase for phase in own["stopped"] if phase["rank"] == rank]
    numbers = {one["name"]: step for one in samples if isinstance(step := one["values"].get(STEP), int)}
    steps = [*(phase["count"] for phase in phases if phase["name"] == STEP), *numbers.values()]
    times = [
        *(row["time"] for row in samples),
        *(row["time"] for row in stopped),
        *(row.get("last_end", 0) for row in phases),
    ]
    phase = next((phase["name"] for phase in reversed(stopped) if phase["how"] == "killed"), None)
    return Position(rank, node, steps[-1] if steps else None, numbers.get(STEP), phase, max(times))


def waited_for(ranks: Sequence[Position]) -> list[Position]:
    """Of ranks that have all stopped: those that have not ended the others' last step, or else are not in their phase.

    Ranks that wait need not all be in one phase, since some can pass a broadcast that holds the rest.
    """
    steps = {one: one.numbered_step for one in ranks if one.numbered_step is not None}
    last = max(steps.values(), default=0)
    behind = [one for one, step in steps.items() if step < last]
    if behind and len(steps) - len(behind) >= len(ranks) / 2:
        return behind
    inside = [one for one in ranks if one.phase]
    counts = Counter(one.phase for one in inside)
    # Where as many are in one phase as in another, the rank that moved last got furthest.
    furthest = max(inside, key=lambda one: (counts[one.phase], one.time), default=None)
    if not furthest or counts[furthest.phase] < len(ranks) / 2:
        return []
    return [one for one in ranks if one.phase != furthest.phase]
