"""Follow up on what we asked of Slurm earlier. With nothing outstanding, this makes no call."""

from __future__ import annotations

from slurm_hooks.model import PASS, SKIP, WARN, Report
from slurm_hooks.remedies import people
from slurm_hooks.remedies.announce import FAILED, TAKEN, publish_action
from slurm_hooks.remedies.decision import is_ours
from slurm_hooks.remedies.slurm import NodeState, Slurm
from slurm_hooks.run import Run
from slurm_hooks.text import describe


def forget_reboot(run: Run) -> None:
    run.state.instance.delete("reboot")


def reboot_is_pending(run: Run) -> bool:
    return run.state.instance.read("reboot").get("boot_id") == run.state.boot_id


def cancel_reboot_under_anothers_drain(run: Run, slurm: Slurm, node: NodeState) -> None:
    """Our reboot ends in a resume, which would lift a drain that someone has made since."""
    if "REBOOT_REQUESTED" in node.flags and node.reason and not is_ours(node) and reboot_is_pending(run):
        try:
            slurm.cancel_reboot(run.node.name)
        except OSError as error:
            _announce(run, "cancel-reboot", FAILED, describe(error))
        else:
            forget_reboot(run)
            _announce(run, "cancel-reboot", TAKEN, "someone else has drained the node")


def after_a_clean_run(run: Run, report: Report, may_resume: bool) -> None:
    taken = run.state.instance.read("out_of_service")
    resumes = may_resume and run.settings["resume_when_clean"] and bool(taken) and _cleared(taken["checks"], report)
    if not run.enforcing or not (resumes or reboot_is_pending(run)):
        return
    slurm = Slurm(run.settings, run.deadline)
    node = slurm.node(run.node.name)
    cancel_reboot_under_anothers_drain(run, slurm, node)
    if not node.out_of_service:  # a person has put it back
        run.state.instance.delete("out_of_service")
        if reboot_is_pending(run):
            forget_reboot(run)
    elif resumes and is_ours(node) and not node.rebooting:
        try:
            slurm.resume(run.node.name)
        except OSError as error:
            _announce(run, "resume", FAILED, describe(error))
        else:
            run.state.instance.delete("out_of_service")
            _announce(run, "resume", TAKEN, "the node is clean")


def _cleared(failed_checks: list[str], report: Report) -> bool:
    """A check that failed must have run again: one for the prolog only, say, has not."""
    passed = {check.name for check in report.checks if check.status in (PASS, WARN)}
    return report.verdict in (SKIP, PASS, WARN) and passed.issuperset(failed_checks)


def _announce(run: Run, action: str, outcome: str, cause: str) -> None:
    people.tell_operator(run, "action", *publish_action(run, action, outcome, cause, {}))
