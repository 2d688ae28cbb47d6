"""The report of `job`, for a terminal."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Callable

from slurm_hooks.job_report.attempts import AttemptReport, SampleRow, Stopped
from slurm_hooks.job_report.goodput import Goodput
from slurm_hooks.job_report.running import STILL_SECONDS, RunningReport
from slurm_hooks.job_report.stragglers import SLOW_RATIO, PhaseRow, Slowest, by_name
from slurm_hooks.ledger.job_summaries import GpuUse, JobSummary
from slurm_hooks.model.findings import GpuRef
from slurm_hooks.system.text import counted, listed, one_line, table

_MAX_ROWS = 16  # of one phase, or of a table
_STANDS_OUT = 0.15  # of the median of the job's GPUs
_WHOLE = "{:,.0f}".format
_GPU_COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {
    "MEAN W": ("mean-power-watts", _WHOLE),
    "OF LIMIT": ("power-limit-share", "{:.0%}".format),
    "UTIL": ("mean-utilization-percent", "{:.0f}%".format),
    "PEAK GIB": ("peak-memory-bytes", lambda size: f"{size / 2**30:.1f}"),
    "SAMPLES": ("samples", _WHOLE),
    "POWER THROTTLE S": ("power-throttle-seconds", _WHOLE),
    "THERMAL THROTTLE S": ("thermal-throttle-seconds", _WHOLE),
    "ECC CORRECTED": ("ecc-corrected", _WHOLE),
    "ECC UNCORRECTED": ("ecc-uncorrected", _WHOLE),
}


def of_attempt(attempt: AttemptReport) -> str:
    nodes = attempt["nodes"]
    seconds = max((node["duration_seconds"] or 0 for node in nodes), default=0)
    title = f"Job {attempt['job']} of {nodes[0]['user'] or 'an unknown user'}"
    title += f", after {counted(attempt['attempt'], 'restart')}" if attempt["attempt"] else ""
    title += f", {seconds:,.0f} s" if seconds else ""
    title += f": from {len(nodes):,} of {counted(max(len(nodes), nodes[0]['num_nodes']), 'node')}."
    parts = (
        one_line(title),
        _phases(attempt["phases"]),
        "\n".join(map(_slowest_line, attempt["slowest"])),
        _stopped(attempt["stopped"]),
        _samples(attempt["samples"]),
        _gpus(nodes),
        "\n".join(map(one_line, _remarks(attempt))),
    )
    return "\n\n".join(filter(None, parts))


def _cut_table(header: tuple[str, ...], rows: list[tuple[object, ...]]) -> str:
    return table(header, rows, _MAX_ROWS, "--csv") if rows else ""


def _phases(phases: list[PhaseRow]) -> str:
    shown = []
    for ranks in by_name(phases):
        shown += ranks if len(ranks) <= _MAX_ROWS else sorted(ranks, key=lambda row: -row["mean_seconds"])[:_MAX_ROWS]
    rows = [
        (
            one_line(row["name"], 40), row["rank"], row["node"], row["count"], f"{row['seconds']:.3f}",
            f"{row['mean_seconds']:.3f}", _mebibytes(row["peak_host_bytes"]), _mebibytes(row["peak_gpu_bytes"]),
        )
        for row in shown
    ]  # fmt: skip
    header = ("PHASE", "RANK", "NODE", "TIMES", "SECONDS", "MEAN", "PEAK HOST", "PEAK GPU")
    more = f"\nThese are the {_MAX_ROWS} slowest ranks of a phase; see --csv." if len(shown) < len(phases) else ""
    return table(header, rows) + more if rows else ""


def _mebibytes(size: float | None) -> str | None:
    return None if size is None else f"{size / 2**20:,.0f} MiB"


def _slowest_line(slowest: Slowest) -> str:
    own, others = slowest["mean_seconds"], slowest["others_seconds"]
    who = slowest["node"] if slowest["rank"] is None else f"rank {slowest['rank']} on {slowest['node']}"
    if slowest["arrives_last"]:
        waits = f"They wait {others - own:.3f} s for it each time, so it is slow outside that phase"
        return one_line(f"The others wait in {slowest['name']} for {who}. {waits}.")
    differs = own > SLOW_RATIO * others and own - others >= 0.001
    beside = f"against {others:.3f} s for the others" if differs else "much like the others"
    return one_line(f"Slowest in {slowest['name']}: {who}, {own:.3f} s each time, {beside}.")


def _stopped(stopped: list[Stopped]) -> str:
    rows: list[tuple[object, ...]] = [
        (one_line(row["name"], 40), row["rank"], row["node"], row["how"], one_line(row["exception"] or "-", 200))
        for row in stopped
    ]
    return _cut_table(("UNFINISHED PHASE", "RANK", "NODE", "HOW", "EXCEPTION"), rows)


def _samples(samples: list[SampleRow]) -> str:
    """The table of last samples.

    The newest of each name comes first, so that one rank's `nan-loss` is not lost among all ranks' `step`.
    """
    newest = {id(sample) for sample in {sample["name"]: sample for sample in reversed(samples)}.values()}
    rows: list[tuple[object, ...]] = [
        (
            one_line(row["name"], 40), row["rank"], row["node"],
            one_line(" ".join(f"{key}={value}" for key, value in row["values"].items()), 200),
        )
        for row in sorted(samples, key=lambda sample: id(sample) not in newest)
    ]  # fmt: skip
    return _cut_table(("LAST SAMPLE", "RANK", "NODE", "VALUES"), rows)


def gpu_name(gpu: GpuUse) -> str:
    return str(GpuRef(gpu["index"], gpu["uuid"], gpu["pci"]))


def xids_of(node: JobSummary, gpu: GpuUse) -> str | None:
    if node["xids"] is None:
        return None
    return " ".join(str(xid["number"]) for xid in node["xids"] if xid["gpu"] == gpu_name(gpu)) or "none"


def _gpus(nodes: list[JobSummary]) -> str:
    """The usual figures of the GPUs, and a table of those with a trouble or with figures unlike the others'."""
    gpus = [(node, gpu) for node in nodes for gpu in node["gpus"]]
    if not gpus:
        return ""
    usual = {
        name: statistics.median(known)
        for name in ("mean-power-watts", "mean-utilization-percent")
        if (known := [figure for _, gpu in gpus if (figure := gpu["figures"].get(name)) is not None])
    }

    def has_a_trouble(node: JobSummary, gpu: GpuUse) -> bool:
        troubles = (gpu["figures"].get(name) for name in ("ecc-uncorrected", "thermal-throttle-seconds"))
        return xids_of(node, gpu) not in (None, "none") or any(troubles)

    def is_unusual(gpu: GpuUse) -> bool:
        figures = ((gpu["figures"].get(name), median) for name, median in usual.items())
        return any(figure is not None and abs(figure - median) > _STANDS_OUT * median for figure, median in figures)

    rows: list[tuple[object, ...]] = []
    odd = [(node, gpu) for node, gpu in gpus if has_a_trouble(node, gpu) or is_unusual(gpu)]
    for node, gpu in sorted(odd, key=lambda pair: not has_a_trouble(*pair)):
        cells = (
            None if (figure := gpu["figures"].get(name)) is None else show(figure)
            for name, show in _GPU_COLUMNS.values()
        )
        rows.append((gpu_name(gpu), node["node"], *cells, xids_of(node, gpu)))
    forms = {"mean-power-watts": "{:,.0f} W", "mean-utilization-percent": "{:.0f}% utilisation"}
    medians = " and ".join(forms[name].format(median) for name, median in usual.items())
    summary = counted(len(gpus), "GPU") + (f", with a median of {medians}" if medians else "")
    if unread := sum(node["xids"] is None for node, _ in gpus):
        summary += f". The Xids of {unread:,} are not known"
    if not rows:
        return f"{summary}." if unread else f"{summary}. None stands out."
    return f"{summary}. These stand out:\n" + _cut_table(("GPU", "NODE", *_GPU_COLUMNS, "XIDS"), rows)


def _remarks(attempt: AttemptReport) -> Iterator[str]:
    for reason in dict.fromkeys(attempt["unread"].values()):
        nodes = [node for node, why in attempt["unread"].items() if why == reason]
        yield f"The job's own records from {counted(len(nodes), 'node')} are not shown: {reason}."
    if not any(node["has_own_records"] for node in attempt["nodes"]):
        yield "The job wrote no phase or sample of its own."
    if dropped := attempt["dropped_records"]:
        yield f"Dropped: {counted(dropped, 'record')}, over a limit or malformed. They are in no event."
    if left_out := attempt["left_out_rows"]:
        yield f"Left out to fit the record's size limit: the {counted(left_out, 'oldest row')}."
    if any(node["findings"] or node["warnings"] for node in attempt["nodes"]):
        yield f"A node saw a failure or a warning under this job: see slurm-hooks why {attempt['job']}"


def of_running(running: RunningReport) -> str:
    title = f"Job {running['job']} is running"
    title += f", after {counted(running['attempt'], 'restart')}" if running["attempt"] else ""
    if not running["ranks"]:
        return (
            f"{title}, and has no phases or samples that you can see. They reach the ledger at each periodic check, "
            "for its owner and root."
        )
    age = max(time.time() - min(running["checked"].values()), 0)
    title += f": from {len(running['checked']):,} of {counted(running['num_nodes'], 'node')}"
    title += f", checked up to {age:,.0f} s ago."
    rows: list[tuple[object, ...]] = [
        (rank["rank"], rank["node"], rank["step"], f"{rank['age_seconds']:,.0f} s", one_line(rank["phase"] or "-", 40))
        for rank in running["ranks"]
    ]
    ranks = table(("RANK", "NODE", "LAST STEP", "AGE AT THE CHECK", "IN PHASE"), rows, _MAX_ROWS, "--json")
    lately = "\n".join(["Between the last two checks:", *map(_slowest_line, running["slowest"])])
    return "\n\n".join(filter(None, [one_line(title), ranks, _stuck(running) or lately * bool(running["slowest"])]))


def _stuck(running: RunningReport) -> str:
    """A line for a job whose ranks have all stopped."""
    ranks = running["ranks"]
    if (still := min(rank["age_seconds"] for rank in ranks)) < STILL_SECONDS:
        return ""
    line = f"No rank has recorded anything for {still:,.0f} s."
    if awaited := [f"rank {rank['rank']} on {rank['node']}" for rank in ranks if rank["waited_for"]]:
        line += f" The others wait for {listed(awaited, 8)}."
    return one_line(line)


def of_goodput(found: Goodput) -> str:
    total = found["total_seconds"]
    rows = [
        (part, _clock(seconds), f"{seconds / (total or 1):.1%}")
        if isinstance(seconds, (int, float))
        else (part, None, None)
        for part, seconds in found["seconds"].items()
    ]
    attempts = counted(found["attempts"], "attempt")
    title = f"Goodput of job {found['job']}: {found['goodput']:.1%} of {_clock(total)}, in {attempts}."
    lines = [one_line(title), table(("PART", "TIME", "SHARE"), rows)]
    if found["seconds"]["lost"] is None:
        lacks = "steps" if found["seconds"]["starting"] is None else "checkpoints"
        lines.append(f"A part with a dash is counted as training, since no record of the job's {lacks} was read.")
    return "\n".join(lines)


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
