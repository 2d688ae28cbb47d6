"""A two-week job under `run`: simulated output and nodes, with the real `why`, decisions and goodput."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from slurm_hooks.cli.demo.failed_job import clues_in
from slurm_hooks.job_report.goodput import Goodput, Span, goodput
from slurm_hooks.ledger.job_summaries import CHECKPOINT, STEP, LastSample, OwnRecords
from slurm_hooks.rerun import decide
from slurm_hooks.slurm.own_job import Candidate, OwnJob
from slurm_hooks.system.durations import HOUR
from slurm_hooks.system.hostlist import compressed
from slurm_hooks.why import answer
from slurm_hooks.why.blame import Case
from slurm_hooks.why.job_folder import SavedAttempt
from slurm_hooks.why.placement import Layout

JOB = "4243"
_SIZE, _RANKS = 4, 32
_PARTITION = [Candidate(f"gpu-{number}", True, 192, 2**21, "gpu:8", frozenset()) for number in range(1, 7)]
_SECONDS_QUEUED, _SECONDS_STARTING = 90, 240


class Ending(NamedTuple):
    hours: float
    stalled_seconds: float
    lines: list[str]


_TIMEOUT = "[rank{}]:[E115 ProcessGroupNCCL.cpp:632] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9)"
_STORY = (
    Ending(71.6, 0, ["[rank19]: RuntimeError: CUDA error: uncorrectable ECC error encountered"]),
    Ending(130.9, 600, [_TIMEOUT.format(rank) for rank in range(_RANKS) if rank != 9]),
    Ending(135.5, 0, []),
)


class Played(NamedTuple):
    nodes: str
    attempt: SavedAttempt
    span: Span


def attempts() -> Iterator[Played]:
    excluded: list[str] = []
    now = 0.0
    for number, ending in enumerate(_STORY):
        nodes = [node.name for node in _PARTITION if node.name not in excluded][:_SIZE]
        start, now = now + _SECONDS_QUEUED, now + _SECONDS_QUEUED + ending.hours * HOUR
        attempt = SavedAttempt(number, start, now)
        if ending.lines:
            found = _why(number, ending.lines, nodes)
            attempt.cause, attempt.nodes, attempt.sentences = found.cause, found.nodes, found.sentences
            job = OwnJob(JOB, False, "RUNNING", number, "", start, True, "gpu", "", "", nodes, [], excluded, "")
            attempt.excluded = excluded = decide.to_leave_out(job, found.nodes, excluded, _PARTITION)
            attempt.decision = decide.requeue_sentence(attempt)
        records = _records(start + _SECONDS_STARTING, now - ending.stalled_seconds)
        yield Played(compressed(nodes), attempt, Span(start, now, bool(ending.lines), [records]))


def goodput_of(played: list[Played]) -> Goodput:
    return goodput(JOB, 0, [one.span for one in played])


def _why(number: int, lines: list[str], nodes: list[str]) -> answer.Answer:
    case = Case(clues_in(lines), "FAILED", Layout(nodes, _RANKS))
    return answer.of_attempt(answer.Inquiry(JOB, number, case, []), numbered=True)


def _records(first_step: float, last_step: float) -> OwnRecords:
    """Of a job that saves a checkpoint every hour."""
    saved = last_step - (last_step - first_step) % HOUR
    samples: list[LastSample] = [
        {"name": name, "rank": 0, "first_time": first_step, "time": last, "values": {}}
        for name, last in ((STEP, last_step), (CHECKPOINT, saved))
    ]
    return {"version": 1, "id": "", "time": last_step, "phases": [], "stopped": [], "samples": samples, "left_out": 0}
