"""Get an agent onto each node: by srun steps of our own, or through the processes that torchrun started."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Callable

from slurm_hooks import paths
from slurm_hooks.burnin.processes import program
from slurm_hooks.burnin.wire import INVITATION_VARIABLE, Invitation
from slurm_hooks.config import Settings
from slurm_hooks.deadline import Deadline
from slurm_hooks.hostlist import hosts
from slurm_hooks.remedies.slurm import Slurm
from slurm_hooks.text import one_line

# The working folder leaves the path, as it may hold a `torch.py`; this copy of the package joins it.
_AGENT = (
    "import sys; sys.path = [*filter(None, sys.path), sys.argv[1]]; "
    "from slurm_hooks.operations.preflight_agent import main; main()"
)
# srun would take these from the job, and give our one task the share of one of the job's.
_TASK_SHAPE = (
    "NTASKS", "NPROCS", "CPUS_PER_", "GPUS", "TRES_PER_TASK", "GPU_BIND", "TRES_BIND", "CPU_BIND",
    "DISTRIBUTION",
)  # fmt: skip
_STEP_OPTIONS = (
    "--ntasks-per-node=1", "--overlap", "--whole", "--cpu-bind=none", "--mpi=none", "--export=ALL", "--input=none",
    "--job-name=preflight",
    "--no-kill", "--kill-on-bad-exit=0", "--wait=0",  # one node's end must not end the others
)  # fmt: skip
_SECONDS_TO_LEAVE = 2


def under_torchrun() -> bool:
    return all(name in os.environ for name in ("TORCHELASTIC_RUN_ID", "GROUP_RANK", "LOCAL_RANK", "MASTER_ADDR"))


@contextmanager
def srun_steps(nodes: list[str], invitation: Invitation, settings: Settings) -> Iterator[Callable[[], dict[str, str]]]:
    """Run an agent on each node of this job. Yields a function that says, by node, how its step has ended."""
    shape = tuple(f"{prefix}_{name}" for prefix in ("SLURM", "SRUN") for name in _TASK_SHAPE)
    environment = {name: value for name, value in os.environ.items() if not name.startswith(shape)}
    environment[INVITATION_VARIABLE] = json.dumps(invitation)
    agent = [sys.executable, "-c", _AGENT, os.path.dirname(os.path.dirname(os.path.abspath(paths.__file__)))]
    with ExitStack() as stack:
        steps = []
        for its_nodes, place in _placements(nodes, settings):
            output = stack.enter_context(tempfile.TemporaryFile())
            step = stack.enter_context(program([_srun(settings), *place, *_STEP_OPTIONS, *agent], output, environment))
            steps.append((its_nodes, step, output))

        def failures() -> dict[str, str]:
            causes = {}
            for its_nodes, step, output in steps:
                if step.poll() is not None:
                    said = " ".join(os.pread(output.fileno(), 4096, 0).decode(errors="replace").split())
                    cause = one_line(f"srun ended with code {step.returncode}: {said}", 400)
                    causes.update(dict.fromkeys(its_nodes, cause))
            return causes

        yield failures
        limit = Deadline(_SECONDS_TO_LEAVE)
        for _, step, _ in steps:
            with suppress(subprocess.TimeoutExpired):  # left to end by itself, it is not on record as cancelled
                step.wait(limit.left())


def _placements(nodes: list[str], settings: Settings) -> list[tuple[list[str], list[str]]]:
    """Each step's nodes, and the options that give its one task on each all of the job's GPUs.

    A step inherits a count by node. From a count by job or by task it would get as few as one GPU on
    a node, so then it asks for what the job has there.
    """
    everywhere = [f"--nodes={len(nodes)}", f"--ntasks={len(nodes)}"]
    if not any(f"SLURM_{name}" in os.environ for name in ("GPUS", "GPUS_PER_TASK", "NTASKS_PER_GPU")):
        return [(nodes, everywhere)]
    details = Slurm(settings).run("scontrol", "--details", "show", "job", os.environ["SLURM_JOB_ID"])
    shares = re.findall(r"^ +Nodes=(\S+) CPU_IDs=.* GRES=(\S*)", details, re.MULTILINE)
    counts = {
        node: sum(map(int, re.findall(r"\bgpu[^,(]*:(\d+)\(", gres))) for names, gres in shares for node in hosts(names)
    }
    if len(set(counts.values())) == 1:
        return [(nodes, [*everywhere, f"--gres=gpu:{max(counts.values())}"])]
    return [
        ([node], ["--nodes=1", "--ntasks=1", f"--nodelist={node}", f"--gpus={counts.get(node, 0)}"]) for node in nodes
    ]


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
