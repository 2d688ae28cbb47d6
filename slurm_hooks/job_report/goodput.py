"""Where the time of a job with several attempts went. All of it is pure."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Optional, TypedDict

from slurm_hooks.ledger.job_summaries import CHECKPOINT, STEP, OwnRecords
from slurm_hooks.ledger.records import Episode


class Span(NamedTuple):
    """One attempt, with what was recorded of it."""

    start: float
    end: float
    was_cut_short: bool  # it has ended, and not well
    records: Sequence[OwnRecords] = ()
    stalls: Sequence[Episode] = ()


class Seconds(TypedDict):
    """The parts add up to the whole. One that cannot be told is None, and is then part of `training`."""

    training: float
    queued: float
    starting: Optional[float]  # until the first step; it needs the job's own records
    stalled: float  # with no progress
    lost: Optional[float]  # training after an attempt's last checkpoint; it needs records of checkpoints


class Goodput(TypedDict):
    job: str
    attempts: int
    total_seconds: float
    seconds: Seconds
    goodput: float  # the share of `training`


def goodput(job: str, submitted: float | None, spans: Sequence[Span], now: float | None = None) -> Goodput:
    """`now` is given if the job is waiting for its next attempt."""
    has_records = any(_times(span) for span in spans)
    has_checkpoints = any(_times(span, CHECKPOINT) for span in spans)
    parts = [_parts(span, has_records, has_checkpoints) for span in spans]
    starting, stalled, lost = (sum(column) for column in zip(*parts))
    ran = sum(span.end - span.start for span in spans)
    began = spans[0].start if submitted is None else min(submitted, spans[0].start)
    total = max((now or spans[-1].end) - began, ran)
    training = ran - starting - stalled - lost
    seconds: Seconds = {
        "training": round(training, 1),
        "queued": round(total - ran, 1),
        "starting": round(starting, 1) if has_records else None,
        "stalled": round(stalled, 1),
        "lost": round(lost, 1) if has_checkpoints else None,
    }
    total = round(total, 1)
    share = round(seconds["training"] / total, 4) if total else 0
    return {"job": job, "attempts": len(spans), "total_seconds": total, "seconds": seconds, "goodput": share}


def _parts(span: Span, has_records: bool, has_checkpoints: bool) -> tuple[float, float, float]:
    """An attempt's seconds starting, stalled and lost."""

    def within(moment: float, earliest: float = span.start) -> float:
        return min(max(moment, earliest), span.end)

    progress = _times(span, STEP) or _times(span)
    if has_records and not progress:  # it never got to a step
        return span.end - span.start, 0, 0
    first = within(min(progress, default=span.start))
    fatal_stalls = [stall["start"] for stall in span.stalls if not stall.get("recovered")]
    last = max(_times(span)) if progress else min(fatal_stalls, default=span.end)
    last = within(last, first) if span.was_cut_short else span.end
    saved = (
        within(max(_times(span, CHECKPOINT), default=first), first) if has_checkpoints and span.was_cut_short else last
    )
    saved = min(saved, last)
    passing = sum(max(min(stall["end"], saved) - max(stall["start"], first), 0) for stall in span.stalls)
    return first - span.start, span.end - last + min(passing, saved - first), last - saved


def _times(span: Span, name: str | None = None) -> list[float]:
    """When each rank began its first, and ended its last, phase or sample of this name; with None, of any name."""
    times = []
    for record in span.records:
        failed = {(row["name"], row["rank"]) for row in record["stopped"]}
        for phase in record["phases"]:
            has_ended_well = phase["count"] > 1 or (phase["name"], phase["rank"]) not in failed
            if name in (None, phase["name"]) and has_ended_well and "last_end" in phase:
                times += [phase.get("first_start", phase["last_end"]), phase["last_end"]]
        for sample in record["samples"]:
            if name in (None, sample["name"]):
                times += [sample.get("first_time", sample["time"]), sample["time"]]
    return times
