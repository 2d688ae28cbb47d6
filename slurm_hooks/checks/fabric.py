"""The NVSwitch fabric. Without it CUDA does not start, though each GPU looks well."""

from __future__ import annotations

from collections.abc import Iterator

from slurm_hooks.checks.declare import Context, Rule, gpu_check, node_check
from slurm_hooks.checks.nvlink import on_a_whole_board
from slurm_hooks.model import FAIL, NONE, REBOOT, WARN, Finding
from slurm_hooks.snapshot import FABRIC_COMPLETED, FABRIC_IN_PROGRESS, Gpu, Snapshot, Unread

_SEE_THE_SERVICE = "Read `journalctl -u nvidia-fabricmanager`. Its version must equal the driver's."
NOT_READY = Rule(
    "gpu.fabric_not_ready", FAIL, REBOOT,
    "The GPU has not joined the NVSwitch fabric, and the boot's grace time is over.",
    _SEE_THE_SERVICE,
    software=True,
)  # fmt: skip
UNHEALTHY = Rule(
    "gpu.fabric_unhealthy", FAIL, REBOOT,
    "The GPU joined the fabric with an error, has an unhealthy route or is misconfigured.",
    "Reboot; replace the machine if it returns.",
)  # fmt: skip
DEGRADED = Rule(
    "gpu.fabric_degraded", WARN, NONE,
    "The fabric works with less bandwidth, or is recovering.",
    "Collectives may be slow. Reboot if it lasts.",
)  # fmt: skip
MANAGER_DOWN = Rule(
    "gpu.fabric_manager_down", FAIL, REBOOT,
    "The node has NVSwitches, and nv-fabricmanager is not running.",
    _SEE_THE_SERVICE,
    software=True,
)  # fmt: skip

# Two-bit fields of the health mask, by shift: 1 is a fault and 2 is fine, so a healthy mask is not 0.
_DEGRADATIONS = {0: "degraded bandwidth", 2: "route recovery", 6: "access-timeout recovery"}
_ROUTE_UNHEALTHY_SHIFT, _CONFIGURATION_SHIFT = 4, 8
_SUMMARY_UNHEALTHY, _SUMMARY_LIMITED = 2, 3


@gpu_check(NOT_READY, UNHEALTHY, DEGRADED)
def fabric(gpu: Gpu, context: Context) -> Iterator[Finding]:
    """The GPU has joined the fabric, and the fabric is healthy (Hopper and later)."""
    if (
        gpu.errors.get("fabric") == "NOT_SUPPORTED"
        and any(other.get("fabric") for other in context.snapshot.gpus)
        and on_a_whole_board(context)
    ):
        context.excuse_while_booting("the fabric cannot be read yet")
        raise Unread("it reports no fabric state, though others on its board do")
    info = gpu.fabric
    if info["state"] != FABRIC_COMPLETED:
        in_progress = info["state"] == FABRIC_IN_PROGRESS
        if not (on_a_whole_board(context) or (in_progress and len(context.snapshot.gpus) > 1)):
            raise Unread("no fabric is expected here", applies=False)
        context.excuse_while_booting("the fabric is still training")
        yield NOT_READY.found(f"fabric registration {'is still in progress' if in_progress else 'has not started'}")
        return
    mask = info["health_mask"]
    faults = {
        "registration ended in an error": info["status"] != 0,
        "a route is unhealthy": mask >> _ROUTE_UNHEALTHY_SHIFT & 3 == 1,
        "it is misconfigured": mask >> _CONFIGURATION_SHIFT & 0xF >= 2,
        "the driver calls it unhealthy": info["health_summary"] == _SUMMARY_UNHEALTHY,
    }
    degradations = [name for shift, name in _DEGRADATIONS.items() if mask >> shift & 3 == 1]
    if any(faults.values()):
        yield UNHEALTHY.found("fabric: " + ", ".join(fault for fault, seen in faults.items() if seen), **info)
    elif degradations or info["health_summary"] == _SUMMARY_LIMITED:
        yield DEGRADED.found("fabric: " + (", ".join(degradations) or "limited capacity"), **info)


@node_check(MANAGER_DOWN)
def fabric_manager(snapshot: Snapshot, context: Context) -> Iterator[Finding]:
    """The fabric manager runs on a node with NVSwitches. Fabric state can stay healthy after it dies."""
    if not needs_fabric_manager(context):
        raise Unread("no NVSwitch on this node", applies=False)
    if not snapshot.fabric_manager_running:
        context.excuse_while_booting("the fabric manager has not started")
        yield MANAGER_DOWN.found("nv-fabricmanager is not running")


def needs_fabric_manager(context: Context) -> bool:
    if context.instance_type:
        return context.instance_type.fabric == "nvswitch"
    return bool(context.snapshot.get("nvswitches"))
