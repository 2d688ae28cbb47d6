"""`Monitor.start` and `stop`, and the ready-made callbacks in the real libraries."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.job.test_api import in_a_job
from tests.support import needs

TRAINERS = Path(__file__).with_name("trainers.py")


def test_a_phase_can_start_in_one_callback_and_stop_in_another(node):
    code = """
monitor = Monitor()
with monitor.phase("epoch"):
    monitor.start("step"); monitor.stop("step")
    monitor.start("step"); monitor.stop("step", KeyError(7))
    monitor.discard(monitor.start("step"))
    monitor.stop("never started")
"""
    records = in_a_job(node, code)

    assert [(one["name"], one["parent"], one["exception"]) for one in records] == [
        ("step", "epoch", None), ("step", "epoch", "KeyError: 7"), ("epoch", None, None),
    ]  # fmt: skip


def test_a_phase_that_is_open_at_a_crash_is_recorded_once_with_no_complaint(node):
    code = """
from slurm_hooks.job import *
add_sink(lambda record: print(record["name"], record["exception"]))
held = Monitor().phase("step")
held.__enter__()
raise ValueError("bad sample")
"""
    done = subprocess.run([sys.executable, "-c", code], env=node.environment, capture_output=True, text=True)

    assert done.stdout == "step ValueError: bad sample\n"
    assert done.stderr.startswith("Traceback") and done.stderr.endswith("ValueError: bad sample\n")


def test_importing_the_api_imports_no_framework(node):
    code = "import sys; log_event('loaded', names=[name.partition('.')[0] for name in sys.modules])"
    [record] = in_a_job(node, code)

    assert "slurm_hooks" in record["string-list"]["names"]
    assert {"torch", "lightning", "pytorch_lightning", "transformers"}.isdisjoint(record["string-list"]["names"])


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["lightning", "transformers"])
def test_a_callback_records_each_phase_and_a_crash_and_job_names_the_slow_rank(node, tmp_path, framework):
    needs.module(framework)
    needs.root("for a network namespace")
    loopback = f"{needs.program('ip', 'iproute2')} link set lo up"
    two_ranks = f'{loopback}; for n in 0 1; do RANK=$n LOCAL_RANK=$n "$@" & done; wait'
    launcher = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    environment = {**node.environment, **launcher, "SLURM_JOB_ID": "4242", "GLOO_SOCKET_IFNAME": "lo"}
    environment.update(HF_HUB_OFFLINE="1", HOME=str(tmp_path), PATH=os.defpath)
    argv = ["unshare", "--net", "sh", "-c", two_ranks, "sh", sys.executable, TRAINERS, framework]
    node.prolog()
    done = subprocess.run(argv, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=240)
    node.epilog(EXIT_CODE2="1:0")
    phases, samples = (
        [record for record in node.details(kind) if record["context"]["rank"] == 1]
        for kind in ("job-phase", "job-sample")
    )

    step = ["data-wait", "forward", "step"]
    assert [phase["name"] for phase in phases] == [*step * 3, "checkpoint", *step * 2], done.stderr
    assert [(phase["name"], phase["parent"], phase["exception"]) for phase in phases if phase["failed"]] == [
        ("forward", "step", "ValueError: bad sample"), ("step", None, "ValueError: bad sample"),
    ]  # fmt: skip
    assert sum(phase["seconds"] for phase in phases if phase["name"] == "data-wait") >= 3 * 0.2
    assert [(sample["name"], sample["int"]["step"]) for sample in samples] == [
        ("step", 1), ("step", 2), ("step", 3), ("checkpoint", 3), ("step", 4),
    ]  # fmt: skip
    assert "Slowest in forward: rank 1 " in node.cli("job", 4242).stdout
