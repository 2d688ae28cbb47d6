"""After a job has ended on this node."""

from __future__ import annotations

from slurm_hooks.hooks import verdict
from slurm_hooks.hooks.first_look import FirstLook
from slurm_hooks.job import end, roster, spool
from slurm_hooks.model import Report
from slurm_hooks.run import Run
from slurm_hooks.snapshot import Snapshot


def main(run: Run, look: FirstLook) -> tuple[Snapshot, Report]:
    known_before = list(verdict.published_failures(run))
    snapshot, report = verdict.examine(run, look)
    verdict.publish(run, snapshot, report)
    entry = None
    if run.job:
        # Before the response, so that the job's records too are shipped while the hook lingers.
        with run.step("Job"):
            entry = end.entry_for(run, run.job, snapshot, known_before)
            dropped = spool.publish(run, run.job.id, entry, final=True, limit=spool.time_limit(run))
            end.publish(run, run.job, entry, snapshot, report, dropped)
        roster.remove(run, run.job.id)
    verdict.respond(run, snapshot, report, ending=entry)
    return snapshot, report
