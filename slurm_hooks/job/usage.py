"""What a running job uses: its memory, and the bytes that its node sends. None where it cannot be read."""

from __future__ import annotations

import os
import sys
import threading
import time
from contextlib import suppress
from typing import Callable, TypeVar

from slurm_hooks import paths
from slurm_hooks.files import names_in, read_small
from slurm_hooks.probes import efa, nvml_memory

_Value = TypeVar("_Value")
_EFA_SECONDS = 0.5


def within(seconds: float, *functions: Callable[[], _Value]) -> list[_Value | None]:
    """Call functions side by side. One that is late or raises gives None, and a late one is left behind."""
    results: list[_Value | None] = [None] * len(functions)

    def call(position: int) -> None:
        with suppress(Exception):
            results[position] = functions[position]()

    threads = [threading.Thread(target=call, args=(position,), daemon=True) for position in range(len(functions))]
    give_up = time.monotonic() + seconds
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0.0, give_up - time.monotonic()))
    return list(results)


def _family() -> list[int]:
    """This process and its descendants, such as a data loader's workers."""
    pids = [os.getpid()]
    for pid in pids:
        for thread in names_in(f"/proc/{pid}/task"):
            with suppress(OSError):
                pids += map(int, read_small(f"/proc/{pid}/task/{thread}/children").split())
    return pids


def own_bytes() -> int:
    return int(read_small("/proc/self/statm").split()[1]) * os.sysconf("SC_PAGE_SIZE")


def host_bytes() -> int:
    """Forked workers share most of their pages, so each counts for its share (PSS). That is slow to read."""
    family = _family()
    kibibytes = 0
    for pid in family if len(family) > 1 else ():
        with suppress(OSError, IndexError):
            kibibytes += int(read_small(f"/proc/{pid}/smaps_rollup").partition("\nPss:")[2].split()[0])
    return max(kibibytes * 1024, own_bytes())


def gpu_bytes() -> int | None:
    held = nvml_memory.held_by(_family())
    torch = sys.modules.get("torch")
    # In a container NVML gives the host's pids, which are not ours; torch still knows its own share.
    if held is None and torch and torch.cuda.is_initialized():
        return sum(torch.cuda.memory_reserved(device) for device in range(torch.cuda.device_count()))
    return held


def network_sent_bytes() -> int | None:
    try:
        with open(paths.machine("/proc/net/dev")) as table:
            interfaces = [line.split(":", 1) for line in table if ":" in line]
        return sum(int(counters.split()[8]) for name, counters in interfaces if name.strip() != "lo")
    except (OSError, ValueError, IndexError):
        return None


class EfaMeter:
    """EFA's traffic bypasses the kernel, so /proc/net/dev misses it."""

    def __init__(self) -> None:
        self._usable = bool(efa.rdma_devices())

    def sent_bytes(self) -> int | None:
        if not self._usable:
            return None
        [devices] = within(_EFA_SECONDS, lambda: efa.counters(("tx_bytes",)))
        self._usable = devices is not None  # a stuck device costs the job one wait
        return sum(device["tx_bytes"] for device in devices.values()) if devices and all(devices.values()) else None
