"""Events as rows. The columns have fixed widths, so that rows can be printed as they come."""

from __future__ import annotations

import json
from functools import lru_cache

from node_spec.reading import text_at
from slurm_hooks.history.event import Event, Origin, findings_of
from slurm_hooks.text import one_line

HEADER = f"{'TIME (UTC)':<19}  {'NODE':<18}  {'JOB':<8}  {'TYPE':<22}  {'VERDICT':<7}  WHAT"


def row(event: Event) -> str:
    time, origin, job, verdict, what, detail, _ = event
    if verdict and "hook" in detail:
        what = f"{detail['hook']} {detail.get('health-check-name', '')}"
        if detail.get("findings"):
            what += ": " + "; ".join(f"{f['code']}: {text_at(f, 'message')}" for f in findings_of(event))
    elif "error" in detail or "reason" in detail:
        what += f" ({detail.get('error') or detail.get('reason')})"
    line = f"{time[:10]} {time[11:19]}  {_columns(origin, job, verdict)}{what}"
    return line if len(line) <= 400 and line.isprintable() else one_line(line, 400)


@lru_cache(maxsize=16384)
def _columns(origin: Origin, job: str, verdict: str) -> str:
    kind = origin.type.removeprefix("compute-node-")
    return f"{origin.node:<18}  {job or '-':<8}  {kind:<22}  {verdict or '-':<7}  "


def json_line(event: Event) -> str:
    line = event.line.decode("utf-8", "replace")
    # JSON lets some terminal controls stand unescaped; no publisher of ours leaves one so.
    return line if line.isascii() and "\x7f" not in line else json.dumps(json.loads(line))
