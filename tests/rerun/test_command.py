"""`run` stands between a script and its command without changing what either sees."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import pytest

from tests.support.machine import BIN


@pytest.fixture
def start(node, tmp_path):
    """Starts `run` in a job whose Slurm does not answer, so each step of its own fails."""

    def start(script, **variables):
        environment = {**node.environment, "PATH": os.defpath, "SLURM_JOB_ID": "7", "SLURM_SUBMIT_DIR": str(tmp_path)}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        argv = [BIN / "slurm-hooks", "run", "sh", "-c", script, "sh", "--help", b"\xff"]
        return subprocess.Popen(argv, env={**environment, **variables}, cwd=tmp_path, start_new_session=True, **pipes)

    return start


@pytest.mark.parametrize(("ending", "status"), [("exit 0", 0), ("exit 42", 42), ("kill -SEGV $$", -11)])
def test_arguments_input_output_and_exit_pass_untouched(start, ending, status):
    process = start(f'ulimit -c 0; printf "%s|" "$@"; cat; echo own >&2; {ending}')
    printed, errors = process.communicate(b"\0\r\x1b")

    assert (process.returncode, printed) == (status, b"--help|\xff|\0\r\x1b")
    assert [line for line in errors.splitlines() if not line.startswith(b"slurm-hooks: ")] == [b"own"]


@pytest.mark.parametrize("name", ["USR1", "TERM", "INT"])
def test_a_signal_reaches_the_command_which_decides(start, name):
    process = start(f"trap 'echo saved; exit 5' {name}; echo ready; while :; do sleep 0.05; done")
    process.stdout.readline()
    process.send_signal(signal.Signals[f"SIG{name}"])

    assert (process.communicate()[0], process.returncode) == (b"saved\n", 5)


def test_evidence_is_switched_on_unless_the_owner_has_set_it_and_a_healthy_job_leaves_nothing(start, tmp_path):
    show = "env | grep -E '^(TORCH|PYTHONFAULT)' | sort"

    assert start(show).communicate()[0].decode().split() == [
        "PYTHONFAULTHANDLER=1",
        "TORCH_FR_BUFFER_SIZE=2000",
        f"TORCH_FR_DUMP_TEMP_FILE={tmp_path}/slurm-hooks-7/dumps-0/trace_",
        "TORCH_NCCL_DUMP_ON_TIMEOUT=1",
    ]
    own = {"PYTHONFAULTHANDLER": "", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE": "/x", "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
           "TORCH_NCCL_TRACE_BUFFER_SIZE": "9"}  # fmt: skip
    assert start(show, **own).communicate()[0].decode().split() == [f"{name}={value}" for name, value in own.items()]
    assert list(tmp_path.iterdir()) == []


def test_the_command_gets_the_scripts_environment_and_locale(start):
    given = {"LANG": "C", "LC_ALL": "", "LC_CTYPE": "C", "ODD": "a=b\n\udcff"}

    assert start('printf "%s|" "$LC_CTYPE" "$ODD"', **given).communicate()[0] == b"C|a=b\n\xff|"


@pytest.mark.parametrize(
    "variables",
    [{"SLURM_SUBMIT_DIR": "/proc/none"}, {"SLURM_RESTART_COUNT": "x"}, {"SLURM_JOB_ID": ""}, {"SLURM_STEP_ID": "0"}],
)
def test_the_command_runs_whatever_keeps_run_from_its_own_work(start, variables):
    process = start("echo trained", **variables)
    printed, errors = process.communicate()

    assert (process.returncode, printed) == (0, b"trained\n")
    assert errors.startswith(b"slurm-hooks: ") and b"Traceback" not in errors


def test_a_damaged_record_of_an_earlier_attempt_is_skipped(start, tmp_path):
    (tmp_path / "slurm-hooks-7").mkdir()
    (tmp_path / "slurm-hooks-7/attempt-0.json").write_text('{"number": 0, "start": "')
    os.mkfifo(tmp_path / "slurm-hooks-7/attempt-1.json")

    assert start("echo trained", SLURM_RESTART_COUNT="2").communicate(timeout=60)[0] == b"trained\n"


@pytest.mark.parametrize(("mode", "status"), [(None, 127), (0o644, 126), (0o755, 7)])
def test_a_command_that_is_missing_or_is_no_program_exits_as_in_a_shell(node, mode, status):
    if mode:
        node.write("script", "exit 7").chmod(mode)

    assert node.cli("run", "--", node.root / "script", through=["env"]).returncode == status


def test_a_pipe_gets_every_byte_in_order_also_from_a_process_that_outlives_the_command(start):
    printed, _ = start("seq 6000000; (sleep 0.5; echo late) &").communicate()

    assert printed == b"".join(b"%d\n" % number for number in range(1, 6_000_001)) + b"late\n"


def test_a_reader_that_has_gone_ends_the_command_as_it_would_have(start):
    with start("exec yes") as process:
        process.stdout.close()

        assert process.wait() == -signal.SIGPIPE


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_arrives_once_however_it_is_sent(start, send):
    code = "import signal as s; s.pthread_sigmask(0, {40}); print(flush=True); s.sigwait({40}); "
    process = start(f'exec {sys.executable} -c "{code}print(s.sigtimedwait({{40}}, 0.5))"')  # these never merge
    process.stdout.readline()
    send(process.pid, 40)

    assert process.communicate()[0] == b"None\n"


def test_a_suspended_job_goes_on(start):
    process = start("echo ready; read line; echo trained")
    process.stdout.readline()
    os.killpg(process.pid, signal.SIGSTOP)
    time.sleep(1.5)  # past the end of its first wait
    os.killpg(process.pid, signal.SIGCONT)

    assert (process.communicate(b"\n")[0], process.returncode) == (b"trained\n", 0)


def test_all_output_has_passed_when_run_returns_and_a_pipe_that_does_not_block_loses_none(node):
    outlet, inlet = os.pipe()
    os.set_blocking(inlet, False)
    argv = [BIN / "slurm-hooks", "run", "seq", "30000"]
    environment = {**node.environment, "PATH": os.defpath, "SLURM_JOB_ID": "7", "SLURM_SUBMIT_DIR": str(node.root)}
    process = subprocess.Popen(argv, env=environment, stdout=inlet)
    os.set_blocking(outlet, False)
    printed = b""
    while True:
        has_returned = process.poll() is not None
        with contextlib.suppress(BlockingIOError):
            printed += os.read(outlet, 1 << 20 if has_returned else 4096)
        if has_returned:
            break
        time.sleep(0.02)
    os.close(inlet)
    os.close(outlet)

    assert printed.split() == [b"%d" % number for number in range(1, 30_001)]
