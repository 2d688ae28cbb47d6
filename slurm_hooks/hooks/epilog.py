"""The epilog: after a job has ended on this node."""

from __future__ import annotations

from slurm_hooks.examine import evidence, leftovers
from slurm_hooks.job_records import end, quick_failures, roster, start
from slurm_hooks.job_records.spool_publisher import Spools, time_limit
from slurm_hooks.model.blame import blame
from slurm_hooks.model.findings import Finding, Report
from slurm_hooks.model.snapshot import Snapshot
from slurm_hooks.run import Run
from slurm_hooks.service import idle_test
from slurm_hooks.service.respond import respond
from slurm_hooks.slurm.job_env import Job, word_for_a_requeue
from slurm_hooks.watch import activity


def main(run: Run, snapshot: Snapshot) -> tuple[Report, bool]:
    """Run the epilog. Returns the report, and whether to exit non-zero."""
    boot = run.state.boot
    start.cut_oversized_spools()
    if snapshot.get("leftovers") and run.settings["kill_leftovers"] and run.enforcing:
        with run.step("Job"):
            snapshot.leftovers = leftovers.kill(snapshot, roster.jobs(boot), run.settings, run.reading_deadline)
    is_a_test = idle_test.is_own_job(run.state.instance, run.job_id)
    if run.job and not is_a_test:
        quick_failures.note(boot, run.job, roster.jobs(boot).get(run.job.id))
        snapshot.quick_failures = quick_failures.read(boot)
    known_before = list(run.journal.read().boot["incidents"])
    report = evidence.assess(run, snapshot)
    evidence.publish(run, snapshot, report)
    entry = None
    if run.job:
        # Before the response, so that the job's records too are shipped while the hook lingers.
        with run.step("Job"):
            entry = end.entry_for(roster.jobs(boot), run.job, snapshot, known_before)
            _record_the_end(run, run.job, entry, snapshot, report, is_a_test)
        roster.remove(boot, run.job.id, snapshot, report)
    with run.step("Job"):
        roster.note_findings(boot, report)
    return report, respond(run, snapshot, report, ending=entry)


def _record_the_end(
    run: Run, job: Job, entry: roster.Entry, snapshot: Snapshot, report: Report, is_a_test: bool
) -> None:
    boot, settings = run.state.boot, run.settings
    sampled: end.Sampled = {}
    with run.step("Job"):
        sampled = activity.finish(boot, run.journal, job.id, entry)
    ending = end.look_back(job, entry, roster.start_of(boot, job.id, entry), snapshot, report, sampled)
    progress = None
    with run.step("Job"):  # a bad spool must not cost the node's own record of the job
        limit = time_limit(run.reading_deadline)
        spools = Spools(boot, settings["job_record_quota"], run.publisher, run.events.flush, limit)
        progress = spools.publish(job.id, entry, final=True)
    end.publish(run.publisher, run.node.name, ending, progress["dropped"] if progress else 0)
    if end.needs_a_summary(ending, progress) and not is_a_test:
        with run.journal.edit() as journal:
            end.post_summary(journal, run.origin(), ending, progress)
            end.post_failed_preflight(journal, ending, progress)
    opted = entry.opts_into("requeue_on_gpu_failure", settings) or word_for_a_requeue(entry.attempt) in job.words
    if opted and run.enforcing and job.failed and not (entry.refused or is_a_test):
        _requeue_for_a_fault(run, ending)


def _requeue_for_a_fault(run: Run, ending: end.Ending) -> None:
    """Requeue a failed job whose cause was this node, whatever happens to the node."""
    cause, findings, _ = blame(ending.evidence)
    if cause in ("hardware", "node-software") and findings:
        from slurm_hooks.service import jobs

        hit = jobs.AffectedJob(ending.job.id, ending.entry.attempt, Finding.from_json(findings[0]), "hit", True, True)
        with run.journal.edit() as journal:
            jobs.post_message_to_owner(journal, run.node.name, hit, ending.entry)
