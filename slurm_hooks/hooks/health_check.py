"""At every HealthCheckInterval, beside whatever jobs are running."""

from __future__ import annotations

from slurm_hooks import files, paths
from slurm_hooks.hooks import verdict
from slurm_hooks.hooks.first_look import FirstLook
from slurm_hooks.job import roster, spool
from slurm_hooks.model import Report
from slurm_hooks.run import Run
from slurm_hooks.snapshot import Snapshot


def main(run: Run, look: FirstLook) -> tuple[Snapshot, Report]:
    snapshot, report = verdict.examine(run, look)
    verdict.publish(run, snapshot, report)
    with run.step("Job"):
        limit = spool.time_limit(run)
        for job_id, entry in roster.jobs(run).items():
            spool.publish(run, job_id, entry, final=False, limit=limit)
    verdict.respond(run, snapshot, report)
    with run.step("State"):
        roster.tidy(run)
        for folder in (paths.STATE, paths.STATE + "/jobs"):
            files.sweep_temporaries(paths.machine(folder))
    return snapshot, report
