"""`diagnose` on a million Xid lines, no two alike. Run: python -m benchmarks.diagnose"""

import sys
import tempfile

from benchmarks.measure import cost, report
from tests.support.machine import BIN, BUSES

XIDS = (
    (95, "Uncontained: LTC TAG (0x2, 0x1). RST: Yes, D-RST: No"),
    (45, "Ch 00000008"),
    (31, "Ch 00000008, intr 00000000. MMU Fault: ENGINE GRAPHICS faulted @ 0x7f00_00000000"),
    (94, "Contained: SM (0x1). RST: No, D-RST: No"),
    (13, "Graphics Exception: ESR 0x556730=0x117000e"),
)


def main():
    with tempfile.NamedTemporaryFile("w") as log:
        for line in range(1_000_000):
            number, text = XIDS[line % len(XIDS)]
            source = f"(PCI:0000:{BUSES[line % 8]}:00): {number}, pid={line}, name=python3"
            log.write(f"Jan 15 12:00:00 node-1 kernel: [{line / 100:12.6f}] NVRM: Xid {source}, {text}\n")
        log.flush()
        ours = cost([BIN / "slurm-hooks", "diagnose", log.name], expect=1)
        bare = cost([sys.executable, "-c", f"for line in open({log.name!r}): line.split()"])
    report("diagnose, a million Xid lines", ours.seconds, "s", 5)
    report("  against splitting each line in Python", ours.seconds / bare.seconds, "x")
    report("  peak memory", ours.mebibytes, "MiB", 60)


if __name__ == "__main__":
    main()
