"""Both commands' refusals, and the processes beneath them, with no torch."""

import json
import os
import signal
import socket

import pytest

from slurm_hooks.burnin.fleet import Fleet
from slurm_hooks.burnin.processes import run_together
from slurm_hooks.burnin.wire import Line
from tests.support.machine import codes


def test_with_no_torch_the_verdict_is_unknown_and_says_what_to_install(node):
    blocker = node.write("blocked/torch.py", "raise ImportError('no torch here')")
    ran = node.cli("burn-in", env={"PYTHONPATH": str(blocker.parent)})
    assert ran.returncode == 3
    assert "install slurm-hooks[torch]" in ran.stdout


def test_a_torch_that_hangs_as_it_loads_is_abandoned(node):
    blocker = node.write("blocked/torch.py", "import signal; signal.pause()")
    node.configure("burn_in.start_seconds = 1")
    ran = node.cli("burn-in", "--timeout", 1, env={"PYTHONPATH": str(blocker.parent)})
    assert (ran.returncode, "the burn-in stopped (stage: start)" in ran.stderr) == (3, True)


@pytest.mark.parametrize(
    ("arguments", "env", "cause"),
    [
        (["preflight"], {}, "inside sbatch or salloc"),
        (["preflight"], {"SLURM_JOB_NODELIST": "n[1-2]", "SLURM_STEP_NUM_TASKS": "2"}, "not under srun"),
        (["preflight"], {"SLURM_JOB_NODELIST": "n[1-2]"}, "srun is not in"),
        (["burn-in", "--seconds", "-1"], {}, "--seconds"),
        (["burn-in", "--seconds", "nan"], {}, "must be numbers"),
    ],
)
def test_bad_usage_is_named(node, arguments, env, cause):
    ran = node.cli(*arguments, env=env)
    assert (ran.returncode, cause in ran.stderr) == (2, True)


def test_a_step_that_cannot_start_blames_no_node(node):
    node.program("opt/slurm/bin/srun", "echo 'Unable to create step' >&2; exit 1")
    ran = node.cli("preflight", "--json", env={"SLURM_JOB_NODELIST": "n[1-2]"})

    result = json.loads(ran.stdout)
    assert (ran.returncode, result["exclude"]) == (3, [])
    assert [codes(one) for one in result["nodes"]] == [["check.unknown"]] * 2
    assert "Unable to create step" in ran.stdout


def test_preflights_own_crash_blames_no_node(node):
    blocker = node.write("blocked/torch.py", "raise ImportError")
    # On n2, a bug in the agent.
    bug = "import os\nif os.environ.get('SLURMD_NODENAME') == 'n2':\n    del os.geteuid\n"
    node.write("blocked/sitecustomize.py", bug)
    node.program(
        "opt/slurm/bin/srun",
        'while [ "${1#--}" != "$1" ]; do shift; done; export SLURM_LAUNCH_NODE_IPADDR=127.0.0.1\n'
        'for name in n1 n2; do SLURMD_NODENAME=$name "$@" & done; wait',
    )
    ran = node.cli("preflight", env={"SLURM_JOB_NODELIST": "n[1-2]", "PYTHONPATH": str(blocker.parent)})

    assert (ran.returncode, "--exclude" in ran.stdout) == (3, False)
    assert "preflight itself broke: AttributeError" in ran.stdout


def test_a_test_that_hangs_dies_or_raises_costs_only_itself():
    tests = [signal.pause, lambda: os.kill(os.getpid(), 9), lambda: 1 / 0, lambda: {"pid": os.getpid()}]
    hung, died, raised, well = run_together(tests, 2)
    assert (hung, list(died), raised) == ({"hung": 2}, ["error"], {"error": "ZeroDivisionError: division by zero"})
    assert not os.path.exists(f"/proc/{well['pid']}")


def test_the_coordinator_ignores_strangers_and_gives_up_on_a_silent_node():
    fleet = Fleet(patience=0.2, progress=lambda text: None)
    stranger, garbled, mute, well = (
        Line(socket.create_connection(("127.0.0.1", fleet.invitation.port))) for _ in range(4)
    )
    stranger.send({"secret": "a guess", "key": "absent"})
    garbled.socket.sendall(b"GET / HTTP/1.0\n")
    mute.send({"secret": fleet.invitation.secret, "key": "mute"})
    well.send({"secret": fleet.invitation.secret, "key": "well"})
    keys = ["mute", "well", "absent"]

    fleet.gather(keys, 0.5, lambda: "")
    well.send({"answer": {"ok": True}})
    assert fleet.ask("round 1", {key: {} for key in keys}) == {"well": {"ok": True}}
    assert fleet.silent == {"absent": "it did not start within 0.5 s", "mute": "it stopped answering (stage: round 1)"}
    fleet.dismiss(0)
    for line in (stranger, garbled, mute, well):
        line.socket.close()
