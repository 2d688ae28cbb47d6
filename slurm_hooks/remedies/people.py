"""Tell people: the operator through a command of their choice, a job's owner through Slurm."""

from __future__ import annotations

import json
from typing import Any

from slurm_hooks.commands import Command
from slurm_hooks.remedies.slurm import Slurm
from slurm_hooks.run import Run
from slurm_hooks.text import one_line

NOTICE_VERSION = 1
_NOTIFY_SECONDS = 5


def tell_operator(run: Run, kind: str, message: str, detail: dict[str, Any]) -> None:
    """Give a notice of kind `action`, `brake` or `config` to the notify command, if there is one."""
    if "notify_command" not in run.settings:
        return
    notice = {
        "version": NOTICE_VERSION,
        "kind": kind,
        "datetime": run.publisher.timestamp(),
        "cluster-name": run.node.cluster,
        "node": run.node.name,
        "instance-id": run.node.instance_id,
        "message": message,
        "detail": detail,
    }
    with run.step("Notify"):
        limit = run.deadline.within(_NOTIFY_SECONDS)
        finished = Command(run.settings["notify_command"], limit, stdin=json.dumps(notice) + "\n").wait()
        if finished.exit_code:
            raise OSError(f"notify_command exited {finished.exit_code}: {one_line(finished.output.strip(), 300)}")


def tell_owner(slurm: Slurm, job_id: str, text: str) -> None:
    """AdminComment survives a requeue; notify reaches a terminal or a running job's output."""
    try:
        slurm.run("scontrol", "update", f"jobid={job_id}", f"admincomment={text}")
    except OSError as error:
        if "already finished" not in str(error):  # as in an epilog; the ledger still has it, for `why`
            raise
        return
    try:
        slurm.run("scontrol", "notify", job_id, text)
    except TimeoutError:
        raise
    except OSError:
        pass  # Slurm refuses this for a batch job that has not started
