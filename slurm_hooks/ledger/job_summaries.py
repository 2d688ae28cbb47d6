"""The ledger records that each node's epilog writes about one attempt of a job.

There are two under one key. The summary is what the node saw: anyone can read it, and only root can write it. The job's
own records are unverified, and in a folder only its user and root can read them.
"""

from __future__ import annotations

from typing import Literal, Optional, TypedDict

from slurm_hooks.ledger.records import Identified, Kind, Origin, Stamp
from slurm_hooks.model.blame import NodeEvidence
from slurm_hooks.model.findings import GpuRefJson, Status
from slurm_hooks.model.keys import key_of
from slurm_hooks.model.spool import ColumnValue

LONG_SECONDS = 600  # a job that has run for longer always gets a summary
MAX_OWN_BYTES = 256 * 1024  # a DynamoDB item holds 400 KB
STEP, CHECKPOINT = "step", "checkpoint"  # the names of phases and samples that have a meaning


class GpuUse(GpuRefJson):
    """One of the job's GPUs. The figures have the names that they have in `job-end`; one that is unknown is None."""

    figures: dict[str, Optional[float]]


class ClaimedFault(TypedDict):
    node: str
    verdict: Status
    codes: list[str]


class UnverifiedTest(TypedDict):
    """The result of a preflight or a burn-in that the job ran, as the job reports it. Never a reason to act."""

    command: str
    time: float
    verdict: Status
    nodes: list[ClaimedFault]  # those whose verdict was `fail` or `unknown`


class _Attempt(Stamp, NodeEvidence):
    job_id: str
    attempt: int
    uid: Optional[int]
    num_nodes: int
    refused: bool
    exit_code: Optional[int]  # 0 also after a time limit, a cancellation or a requeue
    signal: Optional[int]
    duration_seconds: Optional[float]
    gpu_count: Optional[int]  # None if it is not known which GPUs the job used
    has_own_records: bool


class JobSummary(_Attempt, Identified, Origin):
    """What one node saw of one attempt. `time` is when it ended there."""

    user: Optional[str]
    account: Optional[str]
    had_prolog: bool
    gpus: list[GpuUse]
    not_checked: list[str]  # why the verdict is `unknown`
    unverified_preflight: Optional[UnverifiedTest]
    dropped_records: int  # the job's records that were not published as events


class _GpuUuid(TypedDict):
    uuid: Optional[str]


class JobOutcome(_Attempt):
    """The part of a summary that the fleet's figures need."""

    cluster: str
    node: str
    instance_id: str
    gpus: list[_GpuUuid]


class _PhaseTimes(TypedDict, total=False):
    first_start: float
    last_end: float
    between_seconds: float  # from the end of each run to the start of the next


class PhaseTotal(_PhaseTimes):
    """Totals over the finished runs of one phase on one rank."""

    name: str
    rank: Optional[int]
    count: int
    seconds: float
    peak_host_bytes: Optional[float]
    peak_gpu_bytes: Optional[float]


class StoppedPhase(TypedDict):
    """A run of a phase that raised an exception, or that was still open when the job ended."""

    name: str
    parent: Optional[str]
    rank: Optional[int]
    restart: int  # torchrun's count
    how: Literal["failed", "killed"]
    time: float  # when it failed; for one that was killed, when it began
    exception: Optional[str]  # such as `ValueError: bad sample`


class _SampleTimes(TypedDict, total=False):
    first_time: float
    longest_pause: float  # seconds between two of these samples


class LastSample(_SampleTimes):
    name: str
    rank: Optional[int]
    time: float
    values: dict[str, ColumnValue]


class OwnRecords(Identified):
    """A digest of what the job wrote on one node. All of it is untrusted text."""

    phases: list[PhaseTotal]
    stopped: list[StoppedPhase]  # the earliest first
    samples: list[LastSample]  # the last of each name from each rank
    left_out: int  # rows for which there was no room


def ranks_in(own: OwnRecords) -> set[Optional[int]]:
    """The ranks that recorded anything. None stands for a process with no rank."""
    return {row["rank"] for rows in (own["phases"], own["stopped"], own["samples"]) for row in rows}


class RecordsSoFar(OwnRecords):
    """The same of a running job, as of one periodic check. Its `stopped` has the open phases as `killed`."""

    cluster: str
    node: str
    attempt: int
    recent: list[PhaseTotal]  # of the runs since the check before


SO_FAR = Kind("running-private", RecordsSoFar, key_unit=1)
SUMMARIES = Kind("summaries", JobSummary)
OUTCOMES = SUMMARIES.extract(JobOutcome)
OWN_RECORDS = Kind("summaries-private", OwnRecords)


def key_for(job_id: str, attempt: int, origin: Origin, had_prolog: bool) -> str:
    """The key of both records. An epilog with no prolog may be a repeat by Slurm, so it gets a separate key."""
    return key_of(job_id, attempt, origin["node"], origin["boot_id"][:8], *([] if had_prolog else ["no-prolog"]))
