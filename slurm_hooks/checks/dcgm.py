"""NVIDIA's `dcgmi diag`, when a burn-in was asked to run it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from slurm_hooks.checks.declare import Context, Rule, node_check
from slurm_hooks.model import FAIL, NONE, RESET, WARN, Finding
from slurm_hooks.snapshot import Snapshot, Unread

FAILED = Rule(
    "dcgm.failed", FAIL, RESET,
    "One of `dcgmi diag`'s tests failed on the hardware.",
    "The message has DCGM's own words. Reset the GPU or reboot; replace the machine if it fails again.",
)  # fmt: skip
WARNING = Rule(
    "dcgm.warning", WARN, NONE,
    "`dcgmi diag` warned, or failed a test over a setting, such as persistence mode, and not over a fault.",
    "The message has DCGM's own words.",
    software=True,
)  # fmt: skip
_MONITOR, _CONFIG = 1, 5  # DCGM's severities
# DCGM wants 16 lanes of an L4, which a healthy g6 does not have. `pcie_width` knows better.
_LINK_SHAPE = r"PCIe? link (width|generation)"
# DCGM 3's tests of the set-up, whose failures may have no severity.
_SETUP_TESTS = r"list$|librar|permission|persistence|environment|graphics"


def _is_harmless(result: dict[str, Any]) -> bool:
    if result["status"] == "warn" or re.search(_SETUP_TESTS, result["test"], re.IGNORECASE):
        return True
    return bool(result["warnings"]) and all(
        warning["severity"] in (_MONITOR, _CONFIG) or re.search(_LINK_SHAPE, warning["text"])
        for warning in result["warnings"]
    )


@node_check(FAILED, WARNING)
def dcgm_diag(snapshot: Snapshot, context: Context) -> Iterator[Finding]:
    """`dcgmi diag` passes, if `burn-in` or `preflight` was given a `--dcgm-level`."""
    dcgm = snapshot.get("dcgm")
    if dcgm is None:
        raise Unread("only `burn-in --dcgm-level` runs it", applies=False)
    gpus = {gpu.index: gpu.ref for gpu in snapshot.get("gpus", [])}
    for result in dcgm["results"]:
        if result["status"] in ("fail", "warn"):
            said = " ".join(warning["text"] for warning in result["warnings"]) or result["status"]
            rule = WARNING if _is_harmless(result) else FAILED
            yield rule.found(f"{result['test']}: {said[:400]}", gpus.get(result["gpu"]), level=dcgm["level"])
    if "error" in dcgm:
        raise Unread(dcgm["error"])
    if not any(result["status"] in ("pass", "warn", "fail") for result in dcgm["results"]):
        raise Unread("dcgmi diag skipped every test")
