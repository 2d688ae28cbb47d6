"""The jobs on this node, as the prolog noted them, with the counters that each started from."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Literal, NamedTuple, Optional

from slurm_hooks.config import Settings
from slurm_hooks.model.blame import SeenFinding, seen
from slurm_hooks.model.findings import WARN, Finding, Report
from slurm_hooks.model.snapshot import Counters, Gpu, Snapshot
from slurm_hooks.probes.processes import jobs_with_steps
from slurm_hooks.slurm.job_env import Job, JobOption, OptIn
from slurm_hooks.system import files, paths
from slurm_hooks.system.durations import DAY
from slurm_hooks.system.state import Store

# How a job's GPUs are known. `slurm`: Slurm names them. `alone`: it has no GRES and is the only job, so it has all.
GpuSource = Literal["slurm", "alone", "unknown"]
FOLDERS = ("jobs", "spools", "watch")  # of the state; each has a file for each job
_TOO_MANY, _AFTER_PRUNING = 64, 32  # only a job whose epilog never ran stays here for long
_STALE_SECONDS = DAY
_MAX_NOTED = 64


class Entry(NamedTuple):
    """One job on this node."""

    attempt: int
    gpus: list[str]  # PCI addresses
    failing: list[str]  # the keys of the failures that the node had when the job started
    gpus_from: GpuSource = "slurm"
    started: Optional[float] = None  # on the monotonic clock; None if the job had no prolog here
    refused: bool = False
    shared: Optional[bool] = None  # whether another job has been on the node meanwhile
    user: Optional[str] = None
    sluid: Optional[str] = None
    quota_share: float = 1  # of `job_record_quota`
    warned: Sequence[str] = ()  # the keys of the warnings that stood when the job started
    uptime: Optional[float] = None  # the node's, at the prolog
    uid: Optional[int] = None
    account: Optional[str] = None
    nodelist: str = ""
    num_nodes: int = 1
    options: Sequence[JobOption] = ()
    began: int = 0  # the time of day at the prolog

    def opts_into(self, action: OptIn, settings: Settings) -> bool:
        """Whether the job's comment or its queue's config asks for an action."""
        return settings[action] or action in self.options

    def seconds_run(self) -> float:
        """How long the job has been here; 0 if it had no prolog."""
        if self.uptime is None:
            return 0
        return max(0, float(files.read_small(paths.machine("/proc/uptime")).split()[0]) - self.uptime)

    def failures_under(self, report: Report) -> list[Finding]:
        """The failures that arose since the job started, on its GPUs or on the node as a whole."""
        return [failure for failure in report.failures if failure.key not in self.failing and self._concerns(failure)]

    def findings_under(self, report: Report) -> list[Finding]:
        """The failures and warnings that arose since the job started, on its GPUs or on the node as a whole."""
        warnings = [f for f in report.findings if f.status == WARN and f.key not in self.warned and self._concerns(f)]
        return [*self.failures_under(report), *warnings]

    def _concerns(self, finding: Finding) -> bool:
        return finding.gpu.pci in self.gpus if finding.gpu and finding.gpu.pci else True

    def failures_beside(self, report: Report) -> list[Finding]:
        """The GPU failures that arose since the job started, if it is not known which GPUs it used."""
        if self.gpus_from != "unknown":
            return []
        return [f for f in report.failures if f.key not in self.failing and f.gpu and f.gpu.pci]


def jobs(boot: Store) -> dict[str, Entry]:
    """By job id, the oldest first."""
    return {
        job_id: Entry(**{field: saved[field] for field in Entry._fields if field in saved})
        for job_id, saved in boot.read("roster").items()
    }


def _save(boot: Store, entries: dict[str, Entry]) -> None:
    if entries != jobs(boot):
        boot.write("roster", {job_id: entry._asdict() for job_id, entry in entries.items()})


def gpus_from(job: Job, entries: dict[str, Entry]) -> GpuSource:
    if job.gpu_names:
        return "slurm"
    shared = entries.keys() - {job.id} or (job.id in entries and entries[job.id].gpus_from == "unknown")
    return "unknown" if shared else "alone"


def gpus_of(job: Job, gpus: list[Gpu], boot: Store, numbering: str) -> list[Gpu]:
    """The GPUs that a job can use. One that asked for no GRES can use all, unless the site constrains devices."""
    if job.gpu_names:
        return job.gpus_among(gpus, numbering)
    return gpus if gpus_from(job, jobs(boot)) == "alone" else []


def gpu_addresses(snapshot: Snapshot) -> list[str]:
    """The PCI addresses of the hook's own job's GPUs."""
    return [gpu.pci for gpu in snapshot.get("gpus", []) if gpu.index in snapshot.get("job_gpus", []) and gpu.get("pci")]


def counters(snapshot: Snapshot) -> Counters:
    """Every counter on the node."""
    gpus = {gpu.uuid: gpu.counters() for gpu in snapshot.get("gpus", []) if gpu.get("uuid")}
    return {**gpus, **snapshot.get("efa_counters", {})}


def kernel_counts(snapshot: Snapshot) -> Optional[dict[str, int]]:
    """The counts of Xids so far; None if the log was not read."""
    if snapshot.get("kernel") is None or snapshot.kernel.get("unread"):
        return None
    return snapshot.xid_counts()


def add(boot: Store, job: Job, node_name: str, snapshot: Snapshot, report: Report, refused: bool) -> None:
    # Counters for all GPUs: without PrologFlags=Alloc, Slurm can give a prolog another node's list.
    boot.write(f"jobs/{job.id}", {"counters": counters(snapshot), "xids": kernel_counts(snapshot)})
    boot.delete(f"spools/{job.id}")  # an earlier attempt's
    with boot.locked("roster"):
        entries = jobs(boot)
        entries.pop(job.id, None)
        if len(entries) >= _TOO_MANY or not entries:
            _prune(boot, entries, keep=job.id)
        if not refused:
            entries = {job_id: _joined(entry) for job_id, entry in entries.items()}
        source = gpus_from(job, entries)
        entries[job.id] = Entry(
            attempt=job.attempt,
            gpus=[] if source == "unknown" else gpu_addresses(snapshot),
            failing=[failure.key for failure in report.failures],
            gpus_from=source,
            started=time.monotonic(),
            refused=refused,
            shared=bool(entries),
            user=job.user,
            sluid=job.sluid,
            # Rank 0 often writes most records, so its node gets half of the quota and all share the rest.
            quota_share=0.5 * job.is_first_node(node_name) + 0.5 / job.num_nodes,
            warned=_standing_warnings(report),
            uptime=snapshot.get("uptime"),
            uid=job.uid,
            account=job.account,
            nodelist=job.nodelist,
            num_nodes=job.num_nodes,
            options=job.options,
            began=int(time.time()),
        )
        _save(boot, entries)


def _standing_warnings(report: Report) -> list[str]:
    """The keys of lasting warnings. Kernel log and rate warnings are left out, since each is about a new event."""
    logged = [
        f for check in report.checks for f in check.findings if check.name == "kernel_log" or "line" in f.evidence
    ]
    return [f.key for f in report.findings if f.status == WARN and not f.rate and f not in logged]


def _joined(entry: Entry) -> Entry:
    """A job's entry once another job has come to the node."""
    if entry.gpus_from == "alone":
        return entry._replace(shared=True, gpus=[], gpus_from="unknown")
    return entry._replace(shared=True)


def remove(boot: Store, job_id: str, snapshot: Snapshot, report: Report) -> None:
    with boot.locked("roster"):
        others = {other: entry for other, entry in jobs(boot).items() if other != job_id}
        # A job with no GRES has every GPU again once it is alone, unless a fault arose while it was not.
        if [entry.gpus_from for entry in others.values()] == ["unknown"] and not report.failures:
            everything = [gpu.pci for gpu in snapshot.get("gpus", []) if gpu.get("pci")]
            others = {other: entry._replace(gpus=everything, gpus_from="alone") for other, entry in others.items()}
        _save(boot, others)
    _remove_files(boot, job_id)


def forget(boot: Store, gone: dict[str, Entry]) -> None:
    """Remove these entries, unless a new attempt's prolog has replaced one meanwhile."""
    with boot.locked("roster"):
        entries = jobs(boot)
        for job_id in [job_id for job_id, entry in gone.items() if entries.get(job_id) == entry]:
            del entries[job_id]
            _remove_files(boot, job_id)
        _save(boot, entries)


def tidy(boot: Store) -> None:
    with boot.locked("roster"):
        entries = jobs(boot)
        _prune(boot, entries, keep="")
        _save(boot, entries)


def _prune(boot: Store, entries: dict[str, Entry], keep: str) -> None:
    """Drop the jobs that have no step and are old, or are too many; then the files that no job owns."""
    stale = {job_id for job_id, entry in entries.items() if time.monotonic() - (entry.started or 0) > _STALE_SECONDS}
    surplus = len(entries) - _AFTER_PRUNING if len(entries) >= _TOO_MANY else 0
    if surplus or stale:
        running = jobs_with_steps()
        for position, job_id in enumerate([job_id for job_id in entries if job_id not in running]):
            if position < surplus or job_id in stale:
                del entries[job_id]
                _remove_files(boot, job_id)
    for name in boot.names("jobs"):
        job_id = name.partition("/")[2]
        if job_id not in entries and job_id != keep and not boot.read(name):  # an earlier boot's
            _remove_files(boot, job_id)


def _remove_files(boot: Store, job_id: str) -> None:
    for folder in FOLDERS:
        boot.delete(f"{folder}/{job_id}")
    if boot.writable:
        files.remove(paths.spool_file(job_id))


# Each job's starting counters, and the findings since


def note_findings(boot: Store, report: Report) -> None:
    """Remember what has arisen under each job. An Xid warns only once, and a hot GPU cools before the epilog."""
    if not report.findings:
        return
    with boot.locked("roster"):
        for job_id, entry in jobs(boot).items():
            document = boot.read(f"jobs/{job_id}")
            noted = document.get("findings", {})
            new = {f.key: seen(f) for f in entry.findings_under(report) if f.key not in noted}
            if document and new and len(noted) < _MAX_NOTED:
                boot.write(f"jobs/{job_id}", {**document, "findings": {**noted, **new}})


class Start(NamedTuple):
    """What a job's figures are measured from, and what has been noted under it since."""

    counters: Counters
    xids: dict[str, int] | None
    findings: dict[str, SeenFinding]  # by key


def start_of(boot: Store, job_id: str, entry: Entry) -> Start:
    saved = {} if entry.started is None else boot.read(f"jobs/{job_id}")
    return Start(saved.get("counters", {}), saved.get("xids"), saved.get("findings", {}))
