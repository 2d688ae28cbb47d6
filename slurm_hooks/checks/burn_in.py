"""What `slurm-hooks burn-in` measured. A run on the CPU can fail a node, and never passes one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from slurm_hooks.checks.declare import Context, Rule, node_check
from slurm_hooks.model import FAIL, NONE, REBOOT, REPLACE, WARN, Finding, GpuRef
from slurm_hooks.snapshot import Snapshot, Unread
from slurm_hooks.text import counted

Device = dict[str, Any]
GROUP = "BurnIn"
_SILENT = "Distrust recent results from this node. Replace the machine, and report the GPU's serial number."
WRONG_PRODUCT = Rule(
    "burn.wrong_product", FAIL, REPLACE,
    "A matrix product differs between repeats, or from that of the other GPUs: silent data corruption.",
    _SILENT,
)  # fmt: skip
WRONG_MEMORY = Rule("burn.wrong_memory", FAIL, REPLACE, "Memory did not give back what was written.", _SILENT)
WRONG_COPY = Rule(
    "burn.wrong_copy", FAIL, REBOOT,
    "Data changed on its way to the host or to another of the node's GPUs.",
    "A reboot retrains the links. Replace the machine if it returns.",
)  # fmt: skip
HUNG = Rule(
    "burn.hung", FAIL, REBOOT,
    "A test was still running `burn_in.timeout_seconds` after it should have ended.",
    "Look for Xids in the kernel log, and reboot.",
)  # fmt: skip
SLOW = Rule(
    "burn.slow", FAIL, REBOOT,
    "Under load, a GPU is much slower than others of its model, on this node or in the same preflight.",
    "Every rank of a job waits for it. Look at its clocks, power limit and cooling; replace the machine if it stays.",
)  # fmt: skip
BELOW_FLOOR = Rule(
    "burn.below_floor", WARN, NONE,
    "A speed is below a fixed floor. Healthy machines and software releases vary, so this only warns.",
    "Compare this node with others by `slurm-hooks preflight`.",
)  # fmt: skip

# Each speed: the test that measures it, its key there, its unit, and the threshold that holds it against others.
SPEEDS = {
    "tflops": ("products", "tflops", "TFLOPS", "min_speed_percent"),
    "memory_gb_s": ("memory", "gb_s", "GB/s to memory", "min_speed_percent"),
    "host_gb_s": ("copies", "host_gb_s", "GB/s to the host", "min_copy_percent"),
    "peer_gb_s": ("copies", "peer_gb_s", "GB/s to its peers", "min_copy_percent"),
}
# Half of the best bfloat16 rate measured on a whole SXM GPU, from Stas Bekman's "ML Engineering".
_TFLOPS_FLOORS = {"A100-SXM": 135, "H100 80GB HBM3": 400, "H200": 400, "B200": 870}


def usual(values: Iterable[float]) -> float:
    """The median; of two, the higher."""
    ordered = sorted(values)
    return ordered[len(ordered) // 2]


def speeds_of(device: Device) -> dict[str, float]:
    return {name: device[test][key] for name, (test, key, _, _) in SPEEDS.items() if key in device.get(test, {})}


def norms(devices: list[Device]) -> dict[str, dict[str, Any]]:
    """By kind of device: how many there are, each usual speed, and how many devices gave each digest."""
    found = {}
    for kind in {device["kind"] for device in devices}:
        alike = [device for device in devices if device["kind"] == kind]
        speeds = [speeds_of(device) for device in alike]
        found[kind] = {
            "count": len(alike),
            "digests": _digests(alike),
            "speeds": {name: usual(s[name] for s in speeds if name in s) for name in set().union(*speeds)},
        }
    return found


def _digests(devices: list[Device]) -> dict[str, int]:
    """A device that disagrees with itself has no vote."""
    given = [device["products"]["digest"] for device in devices if device["products"].get("wrong") == 0]
    return {digest: given.count(digest) for digest in set(given)}


def percent_of_usual(context: Context, threshold: str) -> float:
    on_cpu = context.snapshot.burn_in["device"] == "cpu"
    return float(context.limits["min_cpu_speed_percent" if on_cpu else threshold])


def no_pass_on_cpu(snapshot: Snapshot) -> None:
    if snapshot.burn_in["device"] == "cpu":
        raise Unread("ran on the cpu, which says nothing of a GPU", applies=False)


def _devices(snapshot: Snapshot) -> list[Device]:
    burn_in = snapshot.get("burn_in")
    if burn_in is None:
        raise Unread("only `burn-in` and `preflight` load the GPUs", applies=False)
    if not burn_in["devices"]:
        raise Unread(burn_in.get("error") or "the GPUs could not be listed in time")
    return list(burn_in["devices"])


def _about(device: Device, rule: Rule, message: str, **evidence: Any) -> Finding:
    if "uuid" in device:
        return rule.found(message, GpuRef(device.get("index"), device["uuid"], device.get("pci")), **evidence)
    return rule.found(f"{device['name']}: {message}", **evidence)


def hang(snapshot: Snapshot, finding: Finding) -> Finding:
    if snapshot.get("preflight", {}).get("all_hung"):
        raise Unread("a test hung on every node, which points at the software or the time limit")
    return finding


def _completion(snapshot: Snapshot, test: str, shortfalls: Mapping[str, str] = {}) -> Iterator[Finding]:
    """How each test's check ends: one that did not finish on every device is no pass."""
    stopped: dict[str, list[str]] = {}
    for device in _devices(snapshot):
        result = device[test]
        if "hung" in result:
            yield hang(snapshot, _about(device, HUNG, f"the {test} test did not end in {result['hung']:g} s"))
        elif cause := result.get("error") or shortfalls.get(device["name"]):
            stopped.setdefault(cause, []).append(device["name"])
    if stopped:
        raise Unread("; ".join(f"{', '.join(names)}: {cause}" for cause, names in stopped.items()))
    no_pass_on_cpu(snapshot)


def _mistakes(snapshot: Snapshot, test: str, rule: Rule, what: str, where: str) -> Iterator[Finding]:
    for device in _devices(snapshot):
        if wrong := device[test].get("wrong"):
            yield _about(device, rule, f"{counted(wrong, f'wrong {what}')} {where}", wrong=wrong)


def _norms(snapshot: Snapshot) -> dict[str, dict[str, Any]]:
    return snapshot.get("preflight", {}).get("norms") or norms(_devices(snapshot))


@node_check(WRONG_PRODUCT, HUNG, group=GROUP)
def burn_products(snapshot: Snapshot, context: Context) -> Iterator[Finding]:
    """Seeded matrix products are the same, bit for bit, in every repeat and on every GPU of a model."""
    yield from _mistakes(snapshot, "products", WRONG_PRODUCT, "product", "among repeats of the same matrices")
    unsettled = False
    for kind, norm in _norms(snapshot).items():
        alike = [device for device in _devices(snapshot) if device["kind"] == kind]
        votes, own = norm["digests"], _digests(alike)
        right = next((digest for digest, count in votes.items() if 2 * count > sum(votes.values())), None)
        if right:
            for device in alike:
                if (digest := device["products"].get("digest")) in own and digest != right:
                    message = f"its matrix products differ from those of {counted(votes[right], 'other device')}"
                    yield _about(device, WRONG_PRODUCT, message, digest=digest, expected=right)
        elif len(own) > 1:
            yield WRONG_PRODUCT.found("the node's devices disagree on a matrix product, with no majority", digests=own)
        elif own:
            unsettled = True
    if unsettled:
        raise Unread("the nodes disagree on a matrix product, with no majority")
    yield from _completion(snapshot, "products")


@node_check(WRONG_MEMORY, HUNG, group=GROUP)
def burn_memory(snapshot: Snapshot, context: Context) -> Iterator[Finding]:
    """Patterns written over most of each GPU's memory read back unchanged."""
    yield from _mistakes(snapshot, "memory", WRONG_MEMORY, "word", "read back from memory")
    needed, short = context.limits["min_memory_tested_percent"], {}
    for device in _devices(snapshot):
        result = device["memory"]
        if "tested_bytes" in result and (percent := 100 * result["tested_bytes"] / result["total_bytes"]) < needed:
            short[device["name"]] = f"only {percent:.0f}% of the memory could be tested; {needed:g}% is needed"
    yield from _completion(snapshot, "memory", short)


@node_check(WRONG_COPY, HUNG, group=GROUP)
def burn_copies(snapshot: Snapshot, context: Context) -> Iterator[Finding]:
    """Copies to and from the host, and between neighbouring GPUs, arrive unchanged."""
    yield from _mistakes(snapshot, "copies", WRONG_COPY, "word", "in copies to and from the host")
    devices = _devices(snapshot)
    links = [
        {device["name"], peer}
        for device in devices
        for peer, link in device["copies"].get("peers", {}).items()
        if link["wrong"]
    ]
    if links:
        common = set.intersection(*links)
        culprit = next((device for device in devices if {device["name"]} == common), None)
        message = "wrong words in copies between " + ", ".join(sorted({" and ".join(sorted(link)) for link in links}))
        yield _about(culprit, WRONG_COPY, message) if culprit else WRONG_COPY.found(message)
    yield from _completion(snapshot, "copies")


@node_check(SLOW, BELOW_FLOOR, group=GROUP)
def burn_speed(snapshot: Snapshot, context: Context) -> Iterator[Finding]:
    """No GPU computes or copies much more slowly than the others of its model."""
    devices, by_kind = _devices(snapshot), _norms(snapshot)
    for device in devices:
        for name, speed in speeds_of(device).items():
            _, _, unit, threshold = SPEEDS[name]
            typical, floor = by_kind[device["kind"]]["speeds"][name], _floor(device, name, context)
            if speed < typical * percent_of_usual(context, threshold) / 100:
                message = f"{speed:.4g} {unit}, where others of its kind reach {typical:.4g}"
                yield _about(device, SLOW, message, **{name: speed, "usual": typical})
            elif speed < floor:
                yield _about(device, BELOW_FLOOR, f"{speed:.4g} {unit}; the floor is {floor:g}", **{name: speed})
    if not any(map(speeds_of, devices)):
        raise Unread("no speed was measured", applies=False)
    no_pass_on_cpu(snapshot)
    if all(by_kind[device["kind"]].get("count") == 1 for device in devices):
        raise Unread("no other GPU of its model gave a speed to compare with", applies=False)


def _floor(device: Device, speed: str, context: Context) -> float:
    model = device["model"]
    on_record = [floor for name, floor in _TFLOPS_FLOORS.items() if name in model]
    default = on_record[0] if speed == "tflops" and on_record and "MIG" not in model and "NVL" not in model else 0
    return 0 if model == "cpu" else context.limits.get(f"min_{speed}", default)
