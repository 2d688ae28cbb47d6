"""An event read back from a line of JSON, with what is filtered on and counted picked out."""

from __future__ import annotations

import json
from datetime import datetime, timezone
from functools import lru_cache
from typing import Any, NamedTuple

from node_spec.parallelcluster import UNREADABLE
from node_spec.reading import text_at
from slurm_hooks.events.health import HEALTH_CHECK_EVENT
from slurm_hooks.model import FAIL, PASS, STATUSES

_TIME_LENGTH = len("2026-01-15T12:00:00.123+00:00")
_BULKY_TYPES = ("job-start", "job-end", "job-phase", "job-sample")


class Origin(NamedTuple):
    type: str
    node: str
    instance: str
    instance_type: str
    dynamic: bool  # ParallelCluster powers such a node down when it is idle


class Event(NamedTuple):
    time: str  # ISO 8601 in UTC, so that the order of the text is the order in time
    origin: Origin
    job: str
    verdict: str  # empty but for a health check's result
    message: str
    detail: dict[str, Any]  # may lack the job's id, and is empty for job records; `line` has it all
    line: bytes


def iso(moment: datetime) -> str:
    aware = moment if moment.tzinfo else moment.replace(tzinfo=timezone.utc)
    return aware.astimezone(timezone.utc).isoformat(timespec="milliseconds")


def parse_time(text: str) -> datetime:
    return datetime.fromisoformat(text.strip().removesuffix(" UTC").replace("Z", "+00:00"))


def parse(line: bytes) -> Event | None:
    """None for a damaged line."""
    try:
        return _by_its_parts(line) or _as_a_whole(line)
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        return None


def _by_its_parts(line: bytes) -> Event | None:
    """The publisher's own layout. But for its time and job, a line mostly repeats an earlier one."""
    before_time, _, rest = line.partition(b', "datetime": "')
    envelope, _, rest = rest.partition(b', "message": "')
    message, _, rest = rest.partition(b'", "detail": {"job-id": ')
    job, _, detail = rest.partition(b", ")
    time, job = envelope[:_TIME_LENGTH], job.strip(b'"')
    plain = time.endswith(b"+00:00") and _is_a_second(time[:19]) and b"\\" not in message
    origin = plain and (job.isdigit() or job == b"null") and _origin_in(before_time, envelope[_TIME_LENGTH + 1 :])
    if not origin:
        return None
    job_id = job.decode() if job != b"null" else ""
    if origin.type in _BULKY_TYPES:
        whole = detail.endswith(b"}}") and detail.count(b"}") == detail.count(b"{") + 2
        return Event(time.decode(), origin, job_id, "", message.decode(), {}, line) if whole else None
    known = _detail_in(origin.type, detail)
    return Event(time.decode(), origin, job_id, known[0], message.decode(), known[1], line) if known else None


@lru_cache(maxsize=64)
def _is_a_second(text: bytes) -> bool:
    return bool(datetime.fromisoformat(text.decode()))


@lru_cache(maxsize=32768)
def _origin_in(before_time: bytes, after_time: bytes) -> Origin | None:
    try:
        return _origin(json.loads(before_time + after_time + b"}"))
    except (ValueError, KeyError):
        return None


@lru_cache(maxsize=16384)
def _detail_in(kind: str, after_job: bytes) -> tuple[str, dict[str, Any]] | None:
    if len(after_job) > 1000:  # a failure's evidence: rare, and too large to keep
        return None
    try:
        detail = json.loads(b"{" + after_job.removesuffix(b"}"))
    except ValueError:
        return None
    return _verdict(kind, detail), detail


def _as_a_whole(line: bytes) -> Event:
    event = json.loads(line)
    origin = _origin(event)
    detail = event["detail"] if isinstance(event.get("detail"), dict) else {}
    job = detail.get("job-id")
    time = iso(parse_time(event["datetime"]))
    message = text_at(event, "message")
    return Event(time, origin, "" if job is None else str(job), _verdict(origin.type, detail), message, detail, line)


def _origin(event: dict[str, Any]) -> Origin:
    if not isinstance(event["event-type"], str):
        raise ValueError("the event's type is not a string")
    instance = text_at(event, "instance-id")
    # The head node's daemons name the node that they speak of in the detail.
    names = (text_at(event, "compute", "name"), text_at(event, "detail", "node", "name"), instance)
    return Origin(
        event["event-type"],
        next((name for name in names if name not in ("", UNREADABLE)), "unknown"),
        instance,
        text_at(event, "compute", "instance-type"),
        text_at(event, "compute", "node-type") == "dynamic",
    )


def _verdict(kind: str, detail: dict[str, Any]) -> str:
    if kind != HEALTH_CHECK_EVENT:
        return ""
    if detail.get("verdict") in STATUSES:
        return str(detail["verdict"])
    return FAIL if detail.get("health-check-result") else PASS  # the stock check's


def findings_of(event: Event) -> list[dict[str, Any]]:
    findings = event.detail.get("findings")
    return [finding for finding in findings if text_at(finding, "code")] if isinstance(findings, list) else []
