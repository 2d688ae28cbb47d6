"""An event read back from a line of JSON, with what is filtered on and counted picked out."""

from __future__ import annotations

import json
import re
from datetime import datetime, timezone
from functools import lru_cache
from typing import Any, NamedTuple

from node_spec.parallelcluster import UNREADABLE
from node_spec.reading import text_at
from slurm_hooks.events.health import HEALTH_CHECK_EVENT
from slurm_hooks.model import FAIL, PASS, STATUSES

_TIME_LENGTH = len("2026-01-15T12:00:00.123+00:00")
_MAX_GISTS, _MAX_KEPT_BYTES = 16384, 1000  # a failure's evidence is rare, and too large to keep
_is_time = re.compile(rb"2\d{3}-(?:0[1-9]|1[0-2])-[0-3]\dT[0-2]\d:[0-5]\d:[0-5]\d\.\d{3}\+00:00").fullmatch
_is_job = re.compile(rb'null|"\d+"').fullmatch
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


Gist = tuple[Origin, str, str, dict[str, Any]]
_GISTS: dict[tuple[bytes, bytes, bytes], Gist] = {}


def iso(moment: datetime) -> str:
    aware = moment if moment.tzinfo else moment.replace(tzinfo=timezone.utc)
    return aware.astimezone(timezone.utc).isoformat(timespec="milliseconds")


def parse_time(text: str) -> datetime:
    return datetime.fromisoformat(text.strip().removesuffix(" UTC").replace("Z", "+00:00"))


def parse(line: bytes) -> Event | None:
    """None for a damaged line.

    But for its time and job, a line in the publisher's layout mostly repeats an earlier one. So it
    is cut into those parts, and only parts that are new are parsed.
    """
    before_time, _, rest = line.partition(b', "datetime": "')
    time = rest[:_TIME_LENGTH]
    envelope, _, rest = rest[_TIME_LENGTH:].partition(b', "detail": {"job-id": ')
    job, _, detail = rest.partition(b", ")
    try:
        gist = _GISTS.get((before_time, envelope, detail)) or _gist(before_time, envelope, detail)
        if gist and _is_time(time) and _is_job(job):
            origin, verdict, message, facts = gist
            job_id = "" if job == b"null" else job[1:-1].decode()
            return tuple.__new__(Event, (time.decode(), origin, job_id, verdict, message, facts, line))
        return _as_a_whole(line)
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        return None


def _gist(before_time: bytes, after_time: bytes, after_job: bytes) -> Gist | None:
    """The origin, verdict, message and detail; None if the line must be parsed as a whole."""
    envelope, _, message = after_time[1:].partition(b', "message": "')
    origin = _origin_in(before_time, envelope)
    if not origin or b"\\" in message or not message.endswith(b'"') or message.count(b'"') > 1:
        return None
    if origin.type in _BULKY_TYPES:
        whole = after_job.endswith(b"}}") and after_job.count(b"}") == after_job.count(b"{") + 2
        return (origin, "", message[:-1].decode(), {}) if whole else None
    if len(after_job) > _MAX_KEPT_BYTES or not after_job.endswith(b"}}"):
        return None
    detail = json.loads(b"{" + after_job[:-1])
    if len(_GISTS) >= _MAX_GISTS:
        _GISTS.clear()
    gist = origin, _verdict(origin.type, detail), message[:-1].decode(), detail
    _GISTS[before_time, after_time, after_job] = gist
    return gist


@lru_cache(maxsize=32768)
def _origin_in(before_time: bytes, after_time: bytes) -> Origin | None:
    try:
        return _origin(json.loads(before_time + after_time + b"}"))
    except (ValueError, KeyError):
        return None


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
