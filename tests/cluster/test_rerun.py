"""`run` on a real Slurm, as an ordinary user."""

import json
import sys
import time
from pathlib import Path

import pytest

from tests.burnin.test_preflight_on_slurm import PYTHON_PATH
from tests.cluster.test_watch import check, show_ranks_to_their_nodes
from tests.support import needs, nvml
from tests.support.machine import BIN, wait_for
from tests.support.ordinary_user import NOBODY
from tests.watch.passing_time import HUNG, TRAINING

pytestmark = pytest.mark.slow
NO_HOOKS = {"Prolog": None, "Epilog": None, "HealthCheckProgram": None, "TaskProlog": None, "PrologFlags": None}
ECC_ERROR = "echo 'RuntimeError: CUDA error: uncorrectable ECC error encountered' >&2; exit 1"
# Takes webhooks inside the cluster's network namespace, and writes each on a line.
RECEIVER = """
import http.server as http
class Handler(http.BaseHTTPRequestHandler):
    def do_POST(self):
        with open("notices", "ab") as file:
            file.write(self.rfile.read(int(self.headers["Content-Length"])) + b"\\n")
        self.send_response(200)
        self.end_headers()
http.HTTPServer(("127.0.0.1", 8099), Handler).serve_forever()
"""


def submit(cluster, task, *options, run="", after=""):
    """A batch job of one `run` line, whose tasks run this shell code. Each attempt's nodes go to a file."""
    program = cluster.work / f"task-{time.monotonic_ns()}"
    program.write_text(task)
    script = (
        "echo $SLURM_JOB_NODELIST >>nodes-$SLURM_JOB_ID\n"
        f"{BIN}/slurm-hooks run {run} -- srun --label --kill-on-bad-exit sh {program} {after}"
    )
    return cluster.submit(*options, script=script, user=NOBODY)


def nodes_of_each_attempt(cluster, job):
    return (cluster.work / f"nodes-{job}").read_text().split()


def fail_on(node):
    return f"[ $SLURMD_NODENAME != {node} ] || {{ {ECC_ERROR}; }}"


def receive_notices(cluster):
    (cluster.work / "receiver.py").write_text(RECEIVER)
    cluster.must("sh", "-c", f"{sys.executable} receiver.py >/dev/null 2>&1 &")
    return lambda: [json.loads(line) for line in (cluster.work / "notices").read_text().splitlines()]


def test_a_torch_job_meets_a_gpu_fault_a_hang_and_a_killed_node_and_reaches_its_last_step(make_cluster):
    needs.module("torch")
    cluster = make_cluster(nodes=5, accounting=True)
    notices = receive_notices(cluster)
    program = Path(__file__).with_name("resuming_job.py")
    task = f"GLOO_SOCKET_IFNAME=lo OMP_NUM_THREADS=1 exec {sys.executable} {program} 60 gpu-fault hang killed-node"
    job = submit(cluster, task, "-N2", "--gres=gpu:4", run="--notify json://127.0.0.1:8099")

    def next_trouble():
        """The attempt's nodes, once both ranks have got to it."""
        show_ranks_to_their_nodes(cluster, 2)
        names = [(cluster.work / f"rank-{rank}").read_text().split()[0] for rank in (0, 1)]
        for rank in (0, 1):
            (cluster.work / f"rank-{rank}").unlink()
        return names

    _, faulty = next_trouble()
    cluster.nodes[faulty].xid(95, gpu=1)
    (cluster.work / "gpu-fault-happened").touch()

    waiting, hung = next_trouble()
    for name in (waiting, hung):
        check(cluster, name, 300, TRAINING)
    running = json.loads(cluster.cli("n1", "job", job, "--json", user=NOBODY).stdout)["running"]
    assert sorted((rank["rank"], rank["step"]) for rank in running[0]["ranks"]) == [(0, 25), (1, 25)]
    assert json.loads(cluster.cli("n1", "job", job, "--json", user=1).stdout)["running"][0]["ranks"] == []
    for seconds in (30, 900):
        check(cluster, waiting, seconds, HUNG)
        check(cluster, hung, seconds, HUNG, gpu1=(70, "0 0"))

    survivor, killed = next_trouble()
    for name in (survivor, killed):
        check(cluster, name, 300, TRAINING)
    cluster.signal_daemon(killed, "KILL")
    # As Slurm does after SlurmdTimeout. A short one would also take sound nodes for dead on a busy machine.
    cluster.must("scontrol", "update", f"nodename={killed}", "state=down", "reason=Not responding")
    output = cluster.finish(job)
    print(output, cluster.cli("n1", "job", job, user=NOBODY).stdout, *notices(), sep="\n")

    assert "rank 0 ran steps 31 to 60; its weight is 1.500" in output
    assert cluster.job(job)["Restarts"] == "3"
    assert hung in cluster.must("scontrol", "show", "hostnames", cluster.job(job)["ExcNodeList"]).split()
    wait_for(lambda: "RUNNING" not in cluster.must("sacct", "-an", "-o", "state"))
    attempts = json.loads(cluster.cli("n1", "why", job, "--json", user=NOBODY).stdout)["attempts"]
    assert [(attempt["cause"], attempt["nodes"]) for attempt in attempts[:3]] == [
        ("hardware", [faulty]), ("hang", [hung]), ("node-failure", [killed]),
    ]  # fmt: skip
    assert [notice["type"] for notice in notices()] == ["warning", "warning", "warning", "success"]
    [goodput] = json.loads(cluster.cli("n1", "job", job, "--json", user=NOBODY).stdout)["goodput"]
    assert goodput["attempts"] == 4 and all(seconds > 0 for seconds in goodput["seconds"].values())
    assert sum(goodput["seconds"].values()) == pytest.approx(goodput["total_seconds"], abs=0.5)
    assert goodput["seconds"]["training"] > 60 * 0.05 - 1  # Slurm counts whole seconds


def test_each_cause_on_a_cluster_that_has_no_hooks(make_cluster):
    cluster = make_cluster(nodes=4, gres=False, **NO_HOOKS)
    network = "echo 'NCCL WARN NET/IB : Got completion with error 12, vendor err 129' >&2; exit 1"
    first_time_only = f'[ -n "$SLURM_RESTART_COUNT" ] || {fail_on("n2")}'
    bug = submit(cluster, "echo 'KeyError: 7' >&2; exit 3")
    loop = submit(cluster, network)
    moved = submit(cluster, f'[ -n "$SLURM_RESTART_COUNT" ] || {{ {ECC_ERROR}; }}', "--exclude=n1")
    whole = submit(cluster, first_time_only, "-N4")
    pinned = submit(cluster, first_time_only, "-w", "n2")
    once = submit(cluster, network, "--no-requeue")
    cancelled = submit(cluster, f"scancel $SLURM_JOB_ID; {network}")

    output = cluster.finish(bug, "FAILED")
    assert (cluster.job(bug)["ExitCode"], cluster.job(bug)["Restarts"]) == ("3:0", "0")
    assert "KeyError: 7" in output.partition("slurm-hooks: ")[2] and "not requeued" in output.splitlines()[-1]
    assert "a fault of a node cannot be ruled out" in output  # nothing has checked one

    output = cluster.finish(loop, "FAILED")
    assert len(nodes_of_each_attempt(cluster, loop)) == 3
    assert "3 attempts in a row have each failed within 10 minutes" in output.splitlines()[-1]

    output = cluster.finish(moved)
    before, after = nodes_of_each_attempt(cluster, moved)
    excluded = cluster.must("scontrol", "show", "hostnames", cluster.job(moved)["ExcNodeList"]).split()
    assert (excluded, after in excluded) == (["n1", before], False)
    assert "uncorrectable ECC" in output  # though Slurm has written over the first attempt's output
    assert json.loads(cluster.cli("n1", "why", moved, "--json", user=NOBODY).stdout)["cause"] == "hardware"

    for job in (whole, pinned):
        assert "Not excluded: n2" in cluster.finish(job)
        assert (cluster.job(job)["Restarts"], cluster.job(job)["ExcNodeList"]) == ("1", "(null)")
    assert "--no-requeue" in cluster.finish(once, "FAILED")
    cluster.finish(cancelled, "CANCELLED")
    assert [cluster.job(job)["Restarts"] for job in (once, cancelled)] == ["0", "0"]


@pytest.mark.parametrize(("lost", "nodes"), [(1, ["n1", "n1", "n2"]), (9, ["n1"] * 4)])
def test_exclusions_that_slurm_never_got_are_sent_again_but_not_for_ever(make_cluster, lost, nodes):
    cluster = make_cluster(gres=False, **NO_HOOKS)
    real = cluster.must("sh", "-c", "command -v scontrol").strip()
    wrapper = cluster.work / "scontrol"  # as if it were killed after the requeue
    wrapper.write_text(
        f'#!/bin/sh\n[ "${{SLURM_RESTART_COUNT:-0}}" -lt {lost} ] || exec {real} "$@"\n'
        f'sed "s/ excnodelist=.*//" | {real}\n'
    )
    wrapper.chmod(0o755)
    path = f"--export=ALL,PATH={cluster.work}:{cluster.environment['PATH']}"
    job = submit(cluster, f'[ -n "$SLURM_RESTART_COUNT" ] || {{ {ECC_ERROR}; }}; echo trained', path)

    assert "trained" in cluster.finish(job)
    assert nodes_of_each_attempt(cluster, job) == nodes


def test_scripts_and_surroundings_that_hide_the_cause_or_the_count(make_cluster):
    cluster = make_cluster(nodes=5, gres=False, **NO_HOOKS)
    first_time_only = f"[ -e ran-$SLURM_JOB_ID ] || {{ touch ran-$SLURM_JOB_ID; {ECC_ERROR}; }}"
    piped = submit(cluster, first_time_only, after="2>&1 | gzip >/dev/null")
    inheriting = submit(cluster, first_time_only, "--export=ALL,SLURM_RESTART_COUNT=4,SLURM_STEP_ID=0")
    contiguous = submit(cluster, f'[ -n "$SLURM_RESTART_COUNT" ] || {fail_on("n2")}', "-N3", "--contiguous", "-xn5")
    script = f'{BIN}/slurm-hooks run --max-restarts 1 -- srun sh -c "{ECC_ERROR}"'
    output = cluster.work / "read-only.out"
    read_only = cluster.submit("-D", cluster.folder, "-o", output, script=script, user=NOBODY)
    fail = f"kill -HUP \\$PPID; sleep 0.5; [ -n '$SLURM_RESTART_COUNT' ] || {{ {ECC_ERROR}; }}"
    hung_up = cluster.submit(script=f'nohup {BIN}/slurm-hooks run -- sh -c "{fail}"', user=NOBODY)
    misplaced = cluster.submit(script=f"srun {BIN}/slurm-hooks run -- true", user=NOBODY)

    cluster.finish(piped)
    assert cluster.job(piped)["Restarts"] == "1"
    for job in (inheriting, contiguous, hung_up):
        assert "attempt 0 (FAILED): a hardware fault" in cluster.finish(job)
    cluster.finish(read_only, "FAILED")
    assert cluster.job(read_only)["Restarts"] == "1" and "its limit of 1 restart" in output.read_text()
    assert "before srun" in cluster.finish(misplaced)


def test_a_preemption_and_the_owners_own_requeues_use_up_nothing(make_cluster):
    def add_partitions(cluster):
        cluster.settings["PreemptType"], cluster.settings["PreemptMode"] = "preempt/partition_prio", "REQUEUE"
        cluster.settings["PartitionName"] = "low Nodes=n1 PriorityTier=0 PreemptMode=REQUEUE GraceTime=30"

    cluster = make_cluster(add_partitions, gres=False, **NO_HOOKS)
    task = f"case $SLURM_RESTART_COUNT in '') touch running; exec sleep 600;; 1) {ECC_ERROR};; esac"
    preempted = submit(cluster, task, "-plow", "-c8", run="--max-restarts 1")
    script = f"""
        trap 'kill -USR1 $!; wait $!; scontrol requeue $SLURM_JOB_ID; sleep 60' USR1
        {BIN}/slurm-hooks run --max-restarts 1 -- sh -c "
            case \\$SLURM_RESTART_COUNT in
                '') trap 'exit 1' USR1; kill -USR1 $$; sleep 600 & wait;;
                1) {ECC_ERROR};;
            esac" &
        wait $!"""
    warned = cluster.submit("-wn2", script=script, user=NOBODY)
    wait_for((cluster.work / "running").exists)
    cluster.submit("-wn1", "-c8")

    for job, words in ((preempted, "it was preempted"), (warned, "ended after a signal")):
        assert words in cluster.finish(job) and cluster.job(job)["Restarts"] == "2"


def test_signals_and_an_arrays_other_tasks_are_left_as_they_would_be(make_cluster):
    cluster = make_cluster(nodes=2, gres=False, **NO_HOOKS)
    array = submit(cluster, f'[ "$SLURM_ARRAY_TASK_ID.$SLURM_RESTART_COUNT" != 2. ] || {{ {ECC_ERROR}; }}', "-a1-2")
    signalled = submit(cluster, "trap 'echo saved; exit 0' USR1; touch ready; sleep 600 & wait")
    wait_for((cluster.work / "ready").exists)
    cluster.must("scancel", "--signal=USR1", signalled)

    assert cluster.finish(signalled) == "0: saved\n"
    counting = "import signal; signal.pthread_sigmask(0, {40}); open('waiting', 'w'); signal.sigwait({40}); "
    counting += "print('again:', signal.sigtimedwait({40}, 1))"  # real-time signals are queued, and never merged
    script = f'trap : 40; {BIN}/slurm-hooks run -- {sys.executable} -c "{counting}"'
    once = cluster.submit(script=script, user=NOBODY)
    wait_for((cluster.work / "waiting").exists)
    cluster.must("scancel", "--full", "--signal=40", once)
    assert cluster.finish(once) == "again: None\n"
    wait_for(lambda: not cluster.must("squeue", "-h"))
    assert [cluster.job(f"{array}_{task}")["Restarts"] for task in (1, 2)] == ["0", "1"]
    assert [path.name for path in cluster.work.glob("slurm-hooks-*")] == [f"slurm-hooks-{array}"]


def test_a_hook_and_run_at_the_same_moment_requeue_once_and_a_hidden_xid_is_left_to_the_epilog(make_cluster):
    cluster = make_cluster(nodes=3)
    task = '[ -n "$SLURM_RESTART_COUNT" ] || {{ touch {0}; while [ ! -e {0}-go ]; do sleep 0.05; done; {1}; }}'
    both = submit(cluster, task.format("a", ECC_ERROR), "--gres=gpu:4", "--comment=requeue_on_gpu_failure")
    hidden = submit(cluster, task.format("b", "echo 'ValueError: loss is nan'; exit 1"), "--gres=gpu:4")
    wait_for(lambda: all((cluster.work / name).exists() for name in "ab"))
    [lost], [contained] = (nodes_of_each_attempt(cluster, job) for job in (both, hidden))
    cluster.nodes[lost].set(1, all=nvml.LOST)
    cluster.nodes[contained].xid(94)
    for name in "ab":
        (cluster.work / f"{name}-go").touch()
    cluster.cli(lost, "health-check")

    for job in (both, hidden):
        print(output := cluster.finish(job))
        assert cluster.job(job)["Restarts"] == "1" and "a hardware fault" in output
    assert cluster.nodes[contained].actions() == [("requeue", "taken")]


def test_a_node_that_fails_the_preflight_is_left_out(make_cluster, library):
    needs.module("torch")
    cluster = make_cluster(nodes=4)
    for node in cluster.nodes.values():
        node.configure('burn_in = { device = "cpu", seconds = 0.05 }')
    (cluster.work / "random.py").write_text("raise SystemExit('a file of the owner was imported')")
    variables = f"--export=ALL,LD_LIBRARY_PATH={library},PYTHONPATH={PYTHON_PATH},FAULT=corrupt@n2"
    job = submit(cluster, "echo trained", "-N3", "--gres=gpu:4", variables, run="--preflight")

    output = cluster.finish(job)
    print(output)
    assert nodes_of_each_attempt(cluster, job) == ["n[1-3]", "n[1,3-4]"]
    assert "preflight.wrong_sum" in output and output.count("trained") == 3
    assert cluster.wait_until_quiet("n2") == ({"IDLE"}, "")
