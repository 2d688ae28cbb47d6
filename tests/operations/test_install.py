import json
import os
import re
import subprocess
import sys

import pytest

from slurm_hooks.probes.simulated import SCENARIOS
from tests.support import needs
from tests.support.machine import BIN, EVENTS, REPOSITORY, TELEMETRY, wait_for

HOOKS = "opt/slurm/etc/scripts"


@pytest.fixture
def node(node):
    node.write(
        "etc/chef/dna.json",
        '{"cluster": {"stack_arn": "arn:aws:cloudformation:r:111122223333:stack/t", "log_group_name": "/g"}}',
    )
    del node.environment["SLURM_HOOKS_PYTHON"]
    return node


def tree(node):
    return {path: path.lstat().st_mtime_ns for path in node.root.rglob("*")}


def start_prolog(node):
    return subprocess.Popen(
        [node.root / HOOKS / "prolog.d/95_slurm_hooks"], env={**node.environment, **node.job_environment()}
    )


def test_install_is_idempotent_and_its_scripts_work(node):
    node.configure('# ours\nmode = "enforce"  # for now\n[queue.a]\nmode = "enforce"\n')
    before = tree(node)
    assert "Would write" in node.cli("install", "--mode", "observe", "--dry-run").stdout
    assert tree(node) == before

    assert "- PrologFlags: Alloc" in node.cli("install", "--mode", "observe", umask=0o077).stdout
    installed = tree(node)
    assert "Nothing to change" in node.cli("install", "--mode", "observe").stdout
    assert tree(node) == installed
    assert (
        node.root / "etc/slurm-hooks.toml"
    ).read_text() == '# ours\nmode = "observe"  # for now\n[queue.a]\nmode = "enforce"\n'
    assert os.listdir(node.root / HOOKS / "prolog.d") == ["95_slurm_hooks"]
    assert list((node.root / "opt/slurm-hooks/current/slurm_hooks/__pycache__").glob("run.*.pyc"))
    assert (start_prolog(node).wait(), node.results()[0]["mode"]) == (0, "observe")


def test_a_hook_under_way_keeps_its_release_through_an_upgrade(node):
    node.cli("install")
    wait = node.program("wait", f"touch {node.root}/waiting; until [ -e {node.root}/go ]; do sleep 0.05; done")
    node.configure(f'site_checks.wait = {{ command = "{wait}", timeout_seconds = 30 }}')
    node.set(3, remapped_rows="0 9 0 1")
    hook = start_prolog(node)
    wait_for((node.root / "waiting").exists)
    subprocess.run(["cp", "-rL", REPOSITORY / "slurm_hooks", node.root / "slurm_hooks"], check=True)
    node.write("slurm_hooks/remedies/response.py", "raise RuntimeError('the next release')")
    subprocess.run([sys.executable, "-m", "slurm_hooks", "install"], cwd=node.root, env=node.environment, check=True)
    node.write("go", "")

    assert (hook.wait(), node.errors()) == (1, [])
    node.periodic()
    assert node.errors() == ["RuntimeError('the next release')"]
    node.cli("install")  # a rollback
    assert start_prolog(node).wait() == 1


def test_a_periodic_check_that_cannot_start_says_so(node):
    node.cli("install")
    node.write("opt/slurm-hooks/current/slurm_hooks/hooks/launch.py", "cut off in the mid")

    assert (node.periodic(), node.slurm_calls()) == (0, [])
    (error,) = node.errors()
    assert "the health-check did not run" in error


def test_uninstall_never_leaves_a_hook_folder_empty(node):
    node.cli("install")
    node.program(f"{HOOKS}/prolog.d/90_stock", "true")
    assert node.cli("uninstall").returncode == 0

    assert os.listdir(node.root / HOOKS / "prolog.d") == ["90_stock"]
    assert subprocess.run([node.root / HOOKS / "epilog.d/10_slurm_hooks"], env=node.environment).returncode == 0
    assert (node.events(), "Nothing to change" in node.cli("uninstall").stdout) == ([], True)


def test_a_chosen_hooks_folder_is_remembered(node):
    node.cli("install", "--hooks-dir", "/etc/slurm")
    node.program("etc/slurm/prolog.d/10_theirs", "true")

    assert "Nothing to change" in node.cli("install").stdout
    assert re.search(r"ok +prolog .*/etc/slurm/prolog.d/95_slurm_hooks runs", node.cli("doctor").stdout)
    assert "no script of ours under /etc/other" in node.cli("uninstall", "--hooks-dir", "/etc/other").stderr
    node.cli("uninstall")
    assert os.listdir(node.root / "etc/slurm/prolog.d") == ["10_theirs"]


@pytest.mark.parametrize("inside", ["prolog.d", "epilog.d/", "prolog/ours"])
def test_nothing_is_installed_inside_a_folder_that_slurm_runs(node, inside):
    before = tree(node)
    result = node.cli("install", "--hooks-dir", f"/etc/slurm/{inside}")

    assert (result.returncode, tree(node)) == (2, before)
    assert result.stderr.endswith("Give the folder above it: /etc/slurm\n")


def test_the_health_check_program_is_found_through_a_link_to_the_command(node):
    (node.root / "slurm-hooks").symlink_to(BIN / "slurm-hooks")
    printed = subprocess.check_output([node.root / "slurm-hooks", "install", "--dry-run"], env=node.environment)

    assert os.path.samefile(re.search(rb"HealthCheckProgram: (.*)", printed)[1], BIN / "slurm-hooks-health-check")


def test_doctor_sees_programs_that_are_missing_and_runs_by_hand(node):
    node.configure('notify_command = ["/no/pager", "-a"]\nsite_checks.disk.command = "/no/check"')
    node.set_slurm(config="HealthCheckProgram = /no/slurm-hooks-health-check")
    node.cli("prolog", env=node.job_environment())
    said = node.cli("doctor").stdout

    assert re.findall(r"^fail .* (/no/\S+) is not a program", said, re.M) == [
        "/no/check",
        "/no/pager",
        "/no/slurm-hooks-health-check",
    ]
    assert re.search("warn +last prolog .* by hand", said)


def test_recipe_metrics_and_log_rotation(node):
    needs.root("for logrotate's su")
    agent = "opt/aws/amazon-cloudwatch-agent"
    node.program(f"{agent}/bin/amazon-cloudwatch-agent-ctl", f'echo "$@" >{node.root}/agent')
    node.cli("install", "--recipe-metrics")
    node.environment["SLURM_HOOKS_PYTHON"] = sys.executable
    node.prolog(COMMENT="recipe=a")

    shipped = json.loads((node.root / agent / "etc/slurm-hooks-recipes.json").read_text())
    assert [
        (f["file_path"], f["log_group_name"]) for f in shipped["logs"]["logs_collected"]["files"]["collect_list"]
    ] == [("/" + TELEMETRY, "/g")]
    assert "append-config" in (node.root / "agent").read_text()
    assert json.loads((node.root / TELEMETRY).read_text())["account_id"] == "111122223333"
    (node.root / EVENTS).parent.chmod(0o1777)
    subprocess.run(
        [needs.program("logrotate"), "-f", "-s", node.root / "status", node.root / "etc/logrotate.d/slurm-hooks"],
        check=True,
    )
    assert (node.events(), "job-start" in node.cli("events").stdout) == ([], True)


@pytest.mark.slow
def test_install_looks_up_the_account(node, moto):
    (node.root / "etc/chef/dna.json").unlink()
    node.cli("install", env={"AWS_ENDPOINT_URL": moto})

    assert (node.root / "etc/slurm-hooks.toml").read_text() == 'account_id = "123456789012"\n'


def test_doctor_names_each_problem_with_its_fix(node):
    node.write(f"{HOOKS}/prolog.d/README", "")
    node.write("etc/parallelcluster/slurm_plugin/slurm_node_spec.json", "{}")
    (node.root / "opt/parallelcluster/shared").rmdir()
    node.configure("mdoe = 1")
    node.set(init="!9")
    node.set_slurm(
        config="Prolog = (null)\nPrologEpilogTimeout = 30", reservation="ReservationName=m Nodes=q-st-a-1 Flags=MAINT"
    )

    result = node.cli("doctor", "--json")
    problems = [item for item in json.loads(result.stdout) if item["status"] != "pass"]
    assert result.returncode == 1
    assert all(problem["fix"] for problem in problems)
    for words in (
        "mdoe: unknown key",
        "'region' is a required property",
        "95_slurm_hooks is not installed",
        "README, fail, and drain",
        "Prolog does not name",
        "lacks Alloc",
        "PrologEpilogTimeout can kill",
        "covers static nodes",
        "events does not exist",
        "the brake sees one node",
        "DRIVER_NOT_LOADED",
        "never run",
    ):
        assert any(words in problem["message"] for problem in problems), words


@pytest.mark.parametrize("script", ["parallelcluster/on-node-configured.sh", "hyperpod/install-slurm-hooks.sh"])
@pytest.mark.parametrize("pip_works", [True, False])
def test_a_bootstrap_script_installs_and_never_fails_the_boot(node, script, pip_works):
    node.program("opt/slurm-hooks/venv/bin/pip", "true" if pip_works else "false")
    (node.root / "opt/slurm-hooks/venv/bin/slurm-hooks").symlink_to(BIN / "slurm-hooks")
    (node.root / "usr/local/bin").mkdir(parents=True)
    environment = {**node.environment, "PATH": f"{BIN}:{os.defpath}"}
    result = subprocess.run(
        [REPOSITORY / "deploy" / script, "a.whl", "enforce"], env=environment, capture_output=True, text=True
    )

    assert (result.returncode, "NOT installed" in result.stderr) == (0, not pip_works)
    assert (node.root / HOOKS / "prolog.d/95_slurm_hooks").exists() == pip_works
    assert (node.root / "usr/local/bin/slurm-hooks").exists() == pip_works


@pytest.mark.slow
def test_the_cloudformation_template_lints():
    needs.module("cfnlint")
    result = subprocess.run(
        [BIN / "cfn-lint", REPOSITORY / "deploy/cloudwatch-alarms.yaml"], capture_output=True, text=True
    )

    assert (result.returncode, result.stdout) == (0, "")


def test_the_demo_shows_a_job_and_a_drain_and_says_that_it_is_simulated(node):
    before = tree(node)
    output = node.cli("demo").stdout

    assert "simulated" in output.splitlines()[0]
    assert "The job would start." in output
    assert "state=drain 'reason=slurm-hooks: gpu.remap_failed GPU3 replace:" in output
    assert tree(node) == before


def test_each_scenario_ends_as_its_name_says():
    from slurm_hooks.operations.demo import play

    verdicts = {name: play(name).report.verdict for name in SCENARIOS}
    assert verdicts == {**dict.fromkeys(SCENARIOS, "fail"), "healthy": "pass", "job-bug": "pass", "overheated": "warn"}


def test_explain_list_checks_and_completion(node):
    assert "fail, reboot" in node.cli("explain", "xid.79").stdout
    assert "did you mean gpu.remap_failed?" in node.cli("explain", "gpu.remap_faild").stderr
    assert "gpu.remap_failed" in node.cli("list-checks").stdout
    completion = {
        "_SLURM_HOOKS_COMPLETE": "bash_complete",
        "COMP_WORDS": "slurm-hooks explain gpu.remap_f",
        "COMP_CWORD": "2",
    }
    assert node.cli(env=completion).stdout == "plain,gpu.remap_failed\n"
