"""The job that Slurm describes in a hook's environment."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Literal, get_args

from slurm_hooks.model.snapshot import Gpu
from slurm_hooks.system import hostlist

# The options that a job can set, as keywords in its comment.
OptIn = Literal["requeue_on_gpu_failure", "requeue_on_stall", "cancel_on_idle"]  # each is also a config key
JobOption = Literal["requeue_on_gpu_failure", "requeue_on_stall", "cancel_on_idle", "no_watch_notices"]


def word_for_a_requeue(attempt: int) -> str:
    """The word with which `run` asks the epilogs to requeue one attempt, if they find a fault under it."""
    return f"requeue_on_a_fault_in_attempt_{attempt}"


def _number(text: str | None) -> int | None:
    return int(text) if text and text.isascii() and text.isdigit() and len(text) < 19 else None


class Job:
    def __init__(self, environment: Mapping[str, str]) -> None:
        get = environment.get
        self.id = get("SLURM_JOB_ID") or get("SLURM_JOBID", "")
        self.sluid = get("SLURM_JOB_SLUID")  # from Slurm 26.05, the name of its cgroup
        self.uid = _number(get("SLURM_JOB_UID"))
        self.user = get("SLURM_JOB_USER")
        self.account = get("SLURM_JOB_ACCOUNT")
        self.partition = get("SLURM_JOB_PARTITION")
        self.nodelist = get("SLURM_JOB_NODELIST") or get("SLURM_NODELIST", "")
        self.num_nodes = _number(get("SLURM_JOB_NUM_NODES")) or 1
        self.attempt = _number(get("SLURM_JOB_RESTART_COUNT")) or 0
        self.comment = get("SLURM_JOB_COMMENT", "")  # the owner's text: never trust it
        self.exit_code, self.signal = _exit_code_and_signal(environment)
        visible = get("CUDA_VISIBLE_DEVICES", "")
        by_id = "GPU-" in visible or "MIG-" in visible
        names = visible if by_id else get("SLURM_JOB_GPUS") or visible
        self.gpu_names = [name.strip() for name in names.split(",") if name.strip()]

    @classmethod
    def from_environment(cls) -> Job | None:
        job = cls(os.environ)
        return job if _number(job.id) is not None else None  # the id becomes a file name

    @property
    def failed(self) -> bool:
        return bool(self.exit_code or self.signal)

    @property
    def options(self) -> list[JobOption]:
        return [option for option in get_args(JobOption) if option in self.words]

    @property
    def words(self) -> list[str]:
        return re.split(r"[\s,;]+", self.comment)

    def is_first_node(self, name: str) -> bool:
        return next(hostlist.hosts(self.nodelist), name) == name

    def gpus_among(self, gpus: list[Gpu], numbering: str) -> list[Gpu]:
        """The job's GPUs, whether Slurm named them by number, by UUID or by MIG id."""
        numbers = _slurm_numbers(gpus, numbering)
        return [gpu for gpu in gpus if any(_refers_to(name, gpu, numbers) for name in self.gpu_names)]


def _exit_code_and_signal(environment: Mapping[str, str]) -> tuple[int | None, int | None]:
    code, colon, signal = environment.get("SLURM_JOB_EXIT_CODE2", "").partition(":")
    if colon:
        return _number(code), _number(signal)
    wait_status = _number(environment.get("SLURM_JOB_EXIT_CODE"))
    return (None, None) if wait_status is None else (wait_status >> 8 & 0xFF, wait_status & 0x7F)


def _slurm_numbers(gpus: list[Gpu], numbering: str) -> dict[int, int]:
    """Slurm's number for each NVML index: the GPU's position in gres.conf."""
    if numbering == "pci":
        return {gpu.index: gpu.index for gpu in gpus}
    minors = {gpu.index: gpu.minor for gpu in gpus if gpu.get("minor") is not None}
    if len(minors) == len(gpus) and minors and min(minors.values()) >= len(gpus):  # nvidia[4-7] are 0-3
        return {index: sorted(minors.values()).index(minor) for index, minor in minors.items()}
    without_minor = [gpu.index for gpu in gpus if gpu.index not in minors]
    unclaimed = set(range(len(gpus))) - set(minors.values())
    if len(without_minor) == len(unclaimed) == 1:  # a lost GPU has the one number that is left
        minors[without_minor[0]] = unclaimed.pop()
    return minors


def _refers_to(name: str, gpu: Gpu, numbers: dict[int, int]) -> bool:
    if _number(name) is not None:
        return numbers.get(gpu.index) == int(name)
    if name in gpu.get("mig_uuids", []):
        return True
    uuid = name.removeprefix("MIG-").partition("/")[0]  # the older MIG-GPU-<uuid>/<gi>/<ci> too
    return len(uuid) > len("GPU-") and str(gpu.get("uuid")).startswith(uuid)
