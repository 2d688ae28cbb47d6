"""The links between GPUs."""

from __future__ import annotations

from collections.abc import Iterator

from node_spec import hardware
from slurm_hooks.checks.declare import Context, Rule, gpu_check
from slurm_hooks.model import FAIL, NONE, RESET, WARN, Finding
from slurm_hooks.snapshot import FABRIC_COMPLETED, Gpu, Unread

DOWN = Rule(
    "gpu.nvlink_down", FAIL, RESET,
    "The GPU has fewer active NVLinks than its model should.",
    "Reset the GPU or reboot; replace the machine if a link stays down.",
)  # fmt: skip
ERRORS = Rule(
    "gpu.nvlink_errors", WARN, NONE,
    "NVLink retries, bad packets or bit errors are above their limits, or a link failed to recover.",
    "Collectives may be slow. Compare this node with others by `slurm-hooks preflight`.",
)  # fmt: skip

_WHOLE_BOARD = 8


def on_a_whole_board(context: Context) -> bool:
    """Whether every link has a far end. Slices of a board and unbridged cards have links down."""
    if context.instance_type:
        return context.instance_type.fabric != "none"
    gpus = context.snapshot.gpus
    joined = any(gpu.get("fabric", {}).get("state") == FABRIC_COMPLETED for gpu in gpus)
    return len(gpus) >= _WHOLE_BOARD or (len(gpus) > 1 and bool(joined or context.snapshot.get("nvswitches")))


@gpu_check(DOWN)
def nvlink_state(gpu: Gpu, context: Context) -> Iterator[Finding]:
    """Every NVLink that the model has is up: 6 on V100, 12 on A100, 18 from H100 on."""
    expected = context.settings.get("expected_nvlinks")
    if expected is None and on_a_whole_board(context):
        model = hardware.gpu_model(context.instance_type.gpu_model if context.instance_type else gpu.name)
        expected = model.nvlinks if model else None
    if not expected:
        raise Unread("no NVLink is expected here", applies=False)
    if any(other.get("mig") for other in context.snapshot.gpus):
        raise Unread("links read as down while a GPU is in MIG mode", applies=False)
    if gpu.errors.get("nvlinks") == "NOT_SUPPORTED":
        context.excuse_while_booting("NVLinks cannot be read yet")
        raise Unread(f"{expected} NVLinks are expected, but the driver does not report them")
    active = sum(gpu.nvlinks)
    if active < expected:
        context.excuse_while_booting("NVLinks are still training")
        down = [link for link, up in enumerate(gpu.nvlinks) if not up]
        yield DOWN.found(f"{active} of {expected} NVLinks are active", down=down)


@gpu_check(ERRORS)
def nvlink_errors(gpu: Gpu, context: Context) -> Iterator[Finding]:
    """NVLink errors are rare."""
    limits = context.limits
    bit_error_rate = gpu.if_supported("nvlink_bit_error_rate")
    if bit_error_rate is not None and bit_error_rate > limits["nvlink_bit_error_rate"]:
        yield ERRORS.found(f"an NVLink's bit error rate is {bit_error_rate:.0e}", bit_error_rate=bit_error_rate)
    counters = {
        "nvlink_retries": ("replays and recoveries", limits["nvlink_retries_per_minute"]),
        "nvlink_bad_packets": ("bad packets", limits["nvlink_bad_packets_per_minute"]),
        "nvlink_failed_recoveries": ("failed recoveries", 0),
    }
    readable = [name for name in counters if gpu.if_supported(name) is not None]
    if not readable:
        raise Unread("no NVLink counters here", applies=False)
    for name in readable:
        what, limit = counters[name]
        change, rate = context.gpu_growth(gpu, name)
        if rate > limit:
            yield ERRORS.found(f"{change:,} new NVLink {what} ({rate:,.1f} a minute)", counter=name, change=change)
