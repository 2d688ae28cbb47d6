"""Breaks torch on one node of a test cluster: FAULT=<kind>@<node>, with this folder on PYTHONPATH.

Each test is a fork of a process that has loaded torch, so that is when it is patched.
"""

import os
import signal
import sys
import time
from pathlib import Path


def break_all_reduce(kind):
    distributed = sys.modules["torch"].distributed
    real = distributed.all_reduce
    stumbling = kind == "stumble" and not Path(os.environ["SLURM_HOOKS_ROOT"], "stumbled").exists()  # slow once

    def all_reduce(tensor):
        # Only between nodes (of two workers each), so that nothing but the pairing can find it.
        faulty = distributed.get_world_size() > 2 and tensor.numel() > 1
        if faulty and kind == "slow":
            time.sleep(1)
        elif faulty and kind == "corrupt":
            tensor[7] += 1
        elif faulty and kind == "hang":
            signal.pause()
        elif faulty and kind == "die":
            os.kill(os.getppid(), signal.SIGKILL)
        elif stumbling and tensor.numel() > 1:
            Path(os.environ["SLURM_HOOKS_ROOT"], "stumbled").touch()
            time.sleep(0.5)
        return real(tensor)

    distributed.all_reduce = all_reduce


def after_fork():
    kind, _, node = os.environ.get("FAULT", "").partition("@")
    if node == os.environ.get("SLURMD_NODENAME") and "torch" in sys.modules:
        break_all_reduce(kind)


os.register_at_fork(after_in_child=after_fork)
