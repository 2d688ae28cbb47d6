"""The `compute-node-action` event: one for each action taken, failed or withheld."""

from __future__ import annotations

from typing import Any

from slurm_hooks.events.publisher import ERROR, WARNING
from slurm_hooks.remedies.decision import BRAKED, Decision
from slurm_hooks.run import Run

ACTION_EVENT = "compute-node-action"
TAKEN, FAILED, WITHHELD = "taken", "failed", "withheld"


def decision_facts(decision: Decision) -> dict[str, Any]:
    return {
        "request": decision.request,
        "reason": decision.reason,
        "why": decision.why,
        "brake": "on" if decision.why == BRAKED else "off",
        "finding": decision.failure.to_json(),
    }


def publish_action(
    run: Run, action: str, outcome: str, cause: str, facts: dict[str, Any]
) -> tuple[str, dict[str, Any]]:
    """Publish and log an action. Returns the event's message and detail."""
    message = f"Action {action} on {run.node.name} {outcome}" + (f": {cause}" if cause else "")
    detail = {
        "job-id": run.job_id,
        "hook": run.hook,
        "node": run.node.name,
        "platform": run.node.platform,
        "mode": run.settings["mode"],
        "action": action,
        "outcome": outcome,
        "cause": cause,
        **facts,
    }
    level = ERROR if outcome == FAILED else WARNING
    run.publisher.publish_event(level, ACTION_EVENT, message, detail=detail)
    run.log.write(level, " - ".join(filter(None, [message, facts.get("why"), facts.get("reason")])))
    return message, detail
