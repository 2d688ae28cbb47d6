"""What the checks say: findings, and the verdict that they add up to."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

SKIP, PASS, WARN, UNKNOWN, FAIL = STATUSES = ("skip", "pass", "warn", "unknown", "fail")
IGNORE = "ignore"  # a status that keeps a finding out of the report
NONE, RESET, REBOOT, REPLACE = REMEDIES = ("none", "reset", "reboot", "replace")
PROLOG, EPILOG, HEALTH_CHECK = HOOKS = ("prolog", "epilog", "health-check")
REPORT_VERSION = 1


def worst(statuses: Iterable[str]) -> str:
    return max(statuses, key=STATUSES.index, default=SKIP)


class GpuRef:
    """Names a GPU by whatever is known of it: a dead one may have only an address."""

    def __init__(self, index: int | None = None, uuid: str | None = None, pci: str | None = None) -> None:
        self.index = index
        self.uuid = uuid
        self.pci = pci

    def __str__(self) -> str:
        return f"GPU{self.index}" if self.index is not None else self.pci or self.uuid or "GPU"

    def to_json(self) -> dict[str, Any]:
        return {"index": self.index, "uuid": self.uuid, "pci": self.pci}


class Finding(NamedTuple):
    code: str
    status: str
    remedy: str
    gpu: GpuRef | None
    message: str
    evidence: dict[str, Any]
    software: bool = False  # a new instance from the same image would fail the same way
    unusable: bool = False  # proof that a job given this GPU cannot run

    @property
    def key(self) -> str:
        """With the boot, this identifies an incident."""
        return f"{self.code} {self.gpu.pci or self.gpu}" if self.gpu else self.code

    def __str__(self) -> str:
        return f"{self.code}{f' {self.gpu}' if self.gpu else ''}: {self.message}"

    def to_json(self) -> dict[str, Any]:
        return {
            "code": self.code,
            "status": self.status,
            "remedy": self.remedy,
            "gpu": self.gpu.to_json() if self.gpu else None,
            "message": self.message,
            "evidence": self.evidence,
        }


class CheckResult(NamedTuple):
    name: str
    group: str  # the name that it is published under: Gpu, Efa, Storage or a site check's own
    status: str
    findings: list[Finding]
    cause: str = ""  # why it, or a part of it, is skip or unknown
    seconds: float = 0.0

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "status": self.status, **({"cause": self.cause} if self.cause else {})}


class Report:
    def __init__(self, checks: list[CheckResult], has_gpus: bool = True) -> None:
        self.checks = checks
        self.findings = sorted(
            (finding for check in checks for finding in check.findings),
            key=lambda finding: (-STATUSES.index(finding.status), -REMEDIES.index(finding.remedy)),
        )
        self.failures = [finding for finding in self.findings if finding.status == FAIL]
        self.remedy = self.failures[0].remedy if self.failures else NONE
        verdict = worst(check.status for check in checks)
        self.verdict = SKIP if verdict == PASS and not has_gpus else verdict

    def by_group(self) -> dict[str, Report]:
        groups = dict.fromkeys(check.group for check in self.checks)
        return {group: Report([check for check in self.checks if check.group == group]) for group in groups}

    def to_json(self) -> dict[str, Any]:
        return {
            "version": REPORT_VERSION,
            "verdict": self.verdict,
            "remedy": self.remedy,
            "findings": [finding.to_json() for finding in self.findings],
            "checks": [check.to_json() for check in self.checks],
        }
