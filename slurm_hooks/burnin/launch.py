"""Get an agent onto each node: by an srun step of our own, or through the processes that torchrun started."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Callable

from slurm_hooks import paths
from slurm_hooks.burnin.processes import SECONDS_TO_DIE, program
from slurm_hooks.burnin.wire import INVITATION_VARIABLE, Invitation
from slurm_hooks.config import Settings
from slurm_hooks.text import one_line

# The working folder leaves the path, as it may hold a `torch.py`; this copy of the package joins it.
_AGENT = (
    "import sys; sys.path = [*filter(None, sys.path), sys.argv[1]]; "
    "from slurm_hooks.operations.preflight_agent import main; main()"
)
# srun would take these from the job, and give our one task the share of one of the job's.
_TASK_SHAPE = (
    "NTASKS", "NPROCS", "CPUS_PER_", "GPUS_PER_TASK", "TRES_PER_TASK", "GPU_BIND", "TRES_BIND", "CPU_BIND",
    "DISTRIBUTION",
)  # fmt: skip
_STEP_OPTIONS = (
    "--ntasks-per-node=1", "--overlap", "--whole", "--cpu-bind=none", "--mpi=none", "--export=ALL", "--input=none",
    "--job-name=preflight",
    "--no-kill", "--kill-on-bad-exit=0", "--wait=0",  # one node's end must not end the others
)  # fmt: skip


def under_torchrun() -> bool:
    return all(name in os.environ for name in ("TORCHELASTIC_RUN_ID", "GROUP_RANK", "LOCAL_RANK", "MASTER_ADDR"))


@contextmanager
def srun_step(nodes: int, invitation: Invitation, settings: Settings) -> Iterator[Callable[[], str]]:
    """Run an agent on each node of this job. Yields a function that says why the step has ended, if it has."""
    shape = tuple(f"{prefix}_{name}" for prefix in ("SLURM", "SRUN") for name in _TASK_SHAPE)
    environment = {name: value for name, value in os.environ.items() if not name.startswith(shape)}
    environment[INVITATION_VARIABLE] = json.dumps(invitation)
    package_home = os.path.dirname(os.path.dirname(os.path.abspath(paths.__file__)))
    step = [_srun(settings), f"--nodes={nodes}", f"--ntasks={nodes}", *_STEP_OPTIONS]
    agent = [sys.executable, "-c", _AGENT, package_home]
    with tempfile.TemporaryFile() as output, program([*step, *agent], output, environment) as srun:

        def failure() -> str:
            if srun.poll() is None:
                return ""
            said = " ".join(os.pread(output.fileno(), 4096, 0).decode(errors="replace").split())
            return one_line(f"srun ended with code {srun.returncode}: {said}", 400)

        yield failure
        with suppress(subprocess.TimeoutExpired):  # left to end by itself, the step is not on record as cancelled
            srun.wait(SECONDS_TO_DIE / 5)


def _srun(settings: Settings) -> str:
    if paths.root():
        folders = f"{paths.root()}/opt/slurm/bin:{paths.root()}/usr/bin"
    else:
        folders = settings.get("slurm_bin") or f"{os.environ.get('PATH', os.defpath)}:/opt/slurm/bin"
    if found := shutil.which("srun", path=folders):
        return found
    raise OSError(f"srun is not in {folders}")


@contextmanager
def shared_through_torchrun(invitation: Invitation | None, seconds: float) -> Iterator[Invitation]:
    """The first node gives its invitation, and every node gets it."""
    environment = os.environ
    key = f"slurm-hooks/preflight/{environment.get('TORCHELASTIC_RESTART_COUNT')}"
    try:
        from torch.distributed import TCPStore  # type: ignore[attr-defined, unused-ignore]

        serving = invitation is not None and environment.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        store = TCPStore(
            environment["MASTER_ADDR"],
            int(environment["MASTER_PORT"]),
            is_master=serving,
            timeout=timedelta(seconds=seconds),
            wait_for_workers=False,
        )
        if invitation:
            store.set(key, json.dumps(invitation))
        shared = Invitation(*json.loads(store.get(key)))
    except (ImportError, RuntimeError) as error:
        raise OSError(f"torchrun's store did not answer: {error}") from None
    yield shared
