"""The GPU memory that some processes hold. Any NVML call can block, so call this off a job's own threads."""

from __future__ import annotations

from collections.abc import Container
from functools import cache
from typing import Any


@cache
def _devices() -> list[Any]:
    import pynvml

    try:
        pynvml.nvmlInit()
        indexes = range(pynvml.nvmlDeviceGetCount())
    except pynvml.NVMLError:
        return []
    devices = []
    for index in indexes:
        try:
            devices.append(pynvml.nvmlDeviceGetHandleByIndex(index))
        except pynvml.NVMLError:  # another job's, behind the device cgroup
            continue
    return devices


def held_by(pids: Container[int]) -> int | None:
    """Bytes on all GPUs together; None if NVML shows none of these processes."""
    import pynvml

    amounts = []
    for device in _devices():
        try:
            processes = pynvml.nvmlDeviceGetComputeRunningProcesses(device)
        except pynvml.NVMLError:
            continue
        amounts += [p.usedGpuMemory for p in processes if p.pid in pids and p.usedGpuMemory is not None]
    return sum(amounts) if amounts else None
