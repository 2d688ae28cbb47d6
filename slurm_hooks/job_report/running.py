"""A running attempt, as its nodes' last periodic checks read it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Optional, TypedDict

from slurm_hooks.job_report.stragglers import Slowest, phase_rows, slowest_of
from slurm_hooks.ledger.job_positions import positions_in, waited_for
from slurm_hooks.ledger.job_summaries import RecordsSoFar

STILL_SECONDS = 60


class RankNow(TypedDict):
    """A rank's `Position`."""

    rank: Optional[int]
    node: str
    step: Optional[int]
    age_seconds: float  # of its last record, when its node was checked
    phase: Optional[str]
    waited_for: bool  # all ranks have stopped, and the others wait for this one


class RunningReport(TypedDict):
    job: str
    attempt: int
    num_nodes: int
    checked: dict[str, float]  # when each node was
    ranks: list[RankNow]  # those furthest behind first
    slowest: list[Slowest]  # since the check before


def running_report(job: str, attempt: int, num_nodes: int, records: Sequence[RecordsSoFar]) -> RunningReport:
    checked = {record["node"]: record["time"] for record in records}
    positions = [one for record in records for one in positions_in(record, record["node"])]
    ages = {one: round(max(checked[one.node] - one.time, 0), 3) for one in positions}
    awaited = set(waited_for(positions)) if min(ages.values(), default=0) >= STILL_SECONDS else ()
    ranks = [
        RankNow(
            rank=one.rank, node=one.node, step=one.step, age_seconds=age, phase=one.phase, waited_for=one in awaited
        )
        for one, age in ages.items()
    ]
    return {
        "job": job,
        "attempt": attempt,
        "num_nodes": num_nodes,
        "checked": checked,
        "ranks": sorted(ranks, key=lambda rank: (-round(rank["age_seconds"]), rank["rank"] or 0)),
        "slowest": slowest_of(phase_rows((record["node"], record["recent"]) for record in records)),
    }
