"""Before a job starts on this node."""

from __future__ import annotations

from slurm_hooks.hooks import verdict
from slurm_hooks.hooks.first_look import FirstLook
from slurm_hooks.job import roster, spool, start
from slurm_hooks.model import Report
from slurm_hooks.run import Run
from slurm_hooks.snapshot import Snapshot


def main(run: Run, look: FirstLook) -> tuple[Snapshot, Report]:
    snapshot, report = verdict.examine(run, look)
    verdict.publish(run, snapshot, report)
    verdict.respond(run, snapshot, report)
    if run.job:
        with run.step("Job"):
            roster.add(run, run.job, snapshot, report)
        if not run.refusing:
            with run.step("Job"):
                start.publish(run, run.job)
            with run.step("Job"):
                spool.create(run.job)
    return snapshot, report
