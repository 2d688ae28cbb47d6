"""Try an installed copy as an operator would. Run: python -m tests.try_installed VENV/bin"""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import nvml
from tests.support.machine import Machine


def main(installed, scratch):
    node = Machine(scratch / "node", nvml.build(scratch / "lib"))
    node.configure('account_id = "111122223333"')
    del node.environment["SLURM_HOOKS_PYTHON"]

    def run(*command, variables=None):
        assignments = [f"{name}={value}" for name, value in (variables or {}).items()]
        return subprocess.run(["env", "-i", *assignments, *command], cwd=scratch, stdout=subprocess.PIPE, text=True)

    assert "state=drain" in run(installed / "slurm-hooks", "demo").stdout
    assert run(installed / "slurm-hooks", "demo", "--report", "fleet.html").returncode == 0
    assert run(installed / "slurm-hooks", "install", variables=node.environment).returncode == 0
    scripts = node.root / "opt/slurm/etc/scripts"
    hooks = [
        scripts / "prolog.d/95_slurm_hooks",
        scripts / "epilog.d/10_slurm_hooks",
        installed / "slurm-hooks-health-check",
    ]
    variables = {**node.environment, **node.job_environment()}
    assert [run(hook, variables=variables).returncode for hook in hooks] == [0, 0, 0]
    node.set(3, remapped_rows="0 9 0 1")
    assert [run(hook, variables=variables).returncode for hook in hooks] == [1, 0, 0]
    assert [result["verdict"] for result in node.results()] == ["pass", "pass", "pass", "fail"]
    assert (node.slurm_node()[0], node.errors()) == ("IDLE+DRAIN", [])
    print(f"The copy in {installed} works.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]).absolute(), Path(folder))
