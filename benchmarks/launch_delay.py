"""The delay that the hooks add to `srun true` on a real Slurm. Run as root: python -m benchmarks.launch_delay"""

import contextlib
import statistics
import tempfile
from pathlib import Path

from benchmarks.measure import report, run_once
from tests.support import nvml
from tests.support.cluster import Cluster

SETUPS = {
    "no hooks": {"Prolog": None, "Epilog": None, "PrologFlags": None},
    "an empty prolog and PrologFlags=Alloc": {"Prolog": "/bin/true", "Epilog": None},
    "the hooks, without PrologFlags=Alloc": {"PrologFlags": None},
    "the hooks and PrologFlags=Alloc": {},
}


def main():
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        library = nvml.build(Path(scratch))
        clusters = {name: Cluster(library, nodes=1, TaskProlog=None, **setup) for name, setup in SETUPS.items()}
        for cluster in clusters.values():
            stack.callback(cluster.stop)
            cluster.start()
        samples = {name: [] for name in clusters}
        for _ in range(11):
            for name, cluster in clusters.items():
                samples[name].append(run_once(cluster.command("srun", "--gres=gpu:4", "true"), cluster.environment))
                cluster.wait_until_quiet("n1")
    medians = {name: statistics.median(seconds[1:]) for name, seconds in samples.items()}
    for name, seconds in medians.items():
        report(f"srun true with {name}", seconds * 1000, "ms")
        report("  against no hooks", seconds / medians["no hooks"], "x")


if __name__ == "__main__":
    main()
