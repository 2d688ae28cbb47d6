"""How far each rank of a job had got by its own records, and which ranks the others were waiting for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from slurm_hooks.ledger.job_summaries import STEP, OwnRecords, ranks_in


class Position(NamedTuple):
    rank: int | None
    node: str
    steps_ended: int | None  # its `step` phases
    step: int | None  # that of its last sample with a `step`, or else `steps_ended`
    phase: str | None  # the innermost that was open
    time: float  # of its last record


def positions_in(own: OwnRecords, node: str) -> list[Position]:
    return [_position(own, node, rank) for rank in sorted(ranks_in(own), key=lambda rank: rank or 0)]


def _position(own: OwnRecords, node: str, rank: int | None) -> Position:
    samples = sorted((one for one in own["samples"] if one["rank"] == rank), key=lambda one: one["time"])
    phases = [phase for phase in own["phases"] if phase["rank"] == rank]
    stopped = [phase for phase in own["stopped"] if phase["rank"] == rank]
    steps_ended = next((phase["count"] for phase in phases if phase["name"] == STEP), None)
    steps = [step for sample in samples if isinstance(step := sample["values"].get(STEP), int)]
    times = [
        *(row["time"] for row in samples),
        *(row["time"] for row in stopped),
        *(row.get("last_end", 0) for row in phases),
    ]
    phase = next((phase["name"] for phase in reversed(stopped) if phase["how"] == "killed"), None)
    return Position(rank, node, steps_ended, steps[-1] if steps else steps_ended, phase, max(times))


def waited_for(ranks: Sequence[Position]) -> list[Position]:
    """Of ranks that have all stopped: those that have not ended the others' last step, or else are not in their phase.

    Ranks that wait need not all be in one phase, since some can pass a broadcast that holds the rest.
    """
    last = max((one.steps_ended or 0 for one in ranks), default=0)
    behind = [one for one in ranks if one.steps_ended == last - 1]
    if behind and sum(one.steps_ended == last for one in ranks) >= len(ranks) / 2:
        return behind
    inside = [one for one in ranks if one.phase]
    counts = Counter(one.phase for one in inside)
    # Where as many are in one phase as in another, the rank that moved last got furthest.
    furthest = max(inside, key=lambda one: (counts[one.phase], one.time), default=None)
    if not furthest or counts[furthest.phase] < len(ranks) / 2:
        return []
    return [one for one in ranks if one.phase != furthest.phase]
