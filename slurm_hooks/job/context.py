"""Which run this process belongs to, from Slurm's, torchrun's or AWS Batch's variables."""

from __future__ import annotations

import os
from functools import cache

from slurm_hooks.job.spool_format import CONTEXT_FIELDS

# The first that is set counts. torchrun's come first: under it, Slurm's describe the launcher.
_VARIABLES = {
    "job-id": ("SLURM_JOB_ID", "SLURM_JOBID", "AWS_BATCH_JOB_ID"),
    "job-name": ("SLURM_JOB_NAME", "TORCHELASTIC_RUN_ID"),
    "attempt": ("SLURM_RESTART_COUNT", "AWS_BATCH_JOB_ATTEMPT", "TORCHELASTIC_RESTART_COUNT"),
    "rank": ("RANK", "SLURM_PROCID", "AWS_BATCH_JOB_NODE_INDEX"),
    "local-rank": ("LOCAL_RANK", "SLURM_LOCALID"),
    "world-size": ("WORLD_SIZE", "SLURM_NTASKS", "AWS_BATCH_JOB_NUM_NODES"),
    "user": ("SLURM_JOB_USER", "USER"),
    "account": ("SLURM_JOB_ACCOUNT",),
    "cluster": ("SLURM_CLUSTER_NAME", "AWS_BATCH_CE_NAME"),
    "host": ("SLURMD_NODENAME",),
}


@cache
def run_context() -> dict[str, str | int]:
    """Read once. A value that is missing or malformed is left out."""
    context: dict[str, str | int] = {}
    for field, names in _VARIABLES.items():
        text = next(filter(None, map(os.environ.get, names)), "").strip()[:256]
        if CONTEXT_FIELDS[field] is int:
            if text.isascii() and text.isdigit() and len(text) < 10:
                context[field] = int(text)
        elif text:
            context[field] = text.partition("#")[0] if field == "job-id" else text  # Batch adds #<node>
    if "SLURM_JOB_ID" in os.environ and "SLURM_RESTART_COUNT" not in os.environ:
        context["attempt"] = 0  # Slurm sets it only after a requeue
    context.setdefault("host", os.uname().nodename)
    return context
