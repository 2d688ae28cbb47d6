"""Commands that look back over the fleet."""

from __future__ import annotations

import functools
import glob
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any, Callable

import click

from slurm_hooks import hostlist, paths
from slurm_hooks.cli.common import Refusal, looking_only, note
from slurm_hooks.cli.ledger import use_ledger
from slurm_hooks.history import job_story, sources
from slurm_hooks.history.event import Event, iso, parse_time
from slurm_hooks.history.fleet import Fleet
from slurm_hooks.history.from_ledger import LedgerEvents
from slurm_hooks.ledger.records import JOBS
from slurm_hooks.model import STATUSES
from slurm_hooks.remedies.slurm import Slurm
from slurm_hooks.run import Run
from slurm_hooks.text import counted, describe
from slurm_hooks.views import events as event_rows
from slurm_hooks.views import fleet_page
from slurm_hooks.views import why as why_text

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_ROWS_PER_WRITE = 500


def _duration(text: str) -> timedelta:
    match = re.fullmatch(r"(\d{1,4}(?:\.\d+)?) ?([smhdw])", text.strip())
    if not match:
        raise ValueError(f"{text!r} is not a time span such as 30m, 12h or 7d")
    return timedelta(**{_UNITS[match[2]]: float(match[1])})


def _moment(text: str) -> datetime:
    with suppress(ValueError):
        return datetime.now(timezone.utc) - _duration(text)
    with suppress(ValueError, OverflowError):
        return parse_time(iso(parse_time(text)))
    raise ValueError(f"{text!r} is neither a time such as 2026-01-15 or 2026-01-15T12:00 (UTC) nor an age such as 12h")


def _source_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option("--until", type=_moment, metavar="TIME", help="Only events before this."),
        click.option("--since", type=_moment, metavar="TIME", help="Only events from a time (UTC) or an age, as 12h."),
        click.option("--region", help="The log group's region."),
        click.option("--log-group", metavar="NAME", help="Read this CloudWatch Logs group."),
        click.option("--ledger", is_flag=True, help="Read the ledger's incidents and actions."),
        click.argument("files", nargs=-1, metavar="[FILE]...", type=click.Path(exists=True, allow_dash=True)),
    ):
        command = option(command)
    return command


def _local_files() -> list[str]:
    return sorted(glob.glob(glob.escape(paths.machine(paths.EVENTS).rpartition("/")[0]) + "/*.events*"))


class _History:
    """The events that a command's options select."""

    def __init__(
        self,
        run: Run,
        files: list[str],
        ledger: bool = False,
        log_group: str | None = None,
        region: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> None:
        chosen = sources.files_at(files)
        if ledger:
            chosen.append(LedgerEvents(functools.partial(use_ledger, run)))
        if log_group:
            from slurm_hooks.history.cloudwatch import LogGroup

            start, end = (moment.timestamp() if moment else None for moment in (since, until))
            chosen.append(LogGroup(log_group, region or run.node.region, start, end))
        self.reader = sources.Reader(chosen, self._show_progress)
        self.with_progress = sys.stderr.isatty()
        self._span = (iso(since) if since else "", iso(until) if until else "~")

    def _show_progress(self, lines: int) -> None:
        if self.with_progress:
            click.echo(f"\r{lines:,} events read", err=True, nl=False)

    def within_span(self, events: Iterator[Event]) -> Iterator[Event]:
        since, until = self._span
        return events if self._span == ("", "~") else (event for event in events if since <= event.time < until)

    def finish(self) -> None:
        if self.with_progress:
            click.echo("\r\x1b[K", err=True, nl=False)
        if self.reader.damaged and self.reader.damaged == self.reader.lines:
            raise Refusal(f"none of the {counted(self.reader.lines, 'line')} read is an event, a line of JSON")
        if self.reader.damaged:
            note(f"Passed over {counted(self.reader.damaged, 'damaged line')}.")


@click.command()
@_source_options
@click.option("--node", "nodes", multiple=True, help="A node's name or instance id, or a list such as gpu-[1-4].")
@click.option("--job", "jobs", multiple=True, help="A job's id.")
@click.option("--type", "types", multiple=True, help="An event type; `compute-node-` can be left off.")
@click.option("--verdict", "verdicts", multiple=True, type=click.Choice(STATUSES), help="A health check's verdict.")
@click.option("--json", "as_json", is_flag=True, help="Print the events as JSON lines.")
@click.option("--follow", "-f", is_flag=True, help="Go on printing events as they come.")
def events(
    files: tuple[str, ...],
    nodes: tuple[str, ...],
    jobs: tuple[str, ...],
    types: tuple[str, ...],
    verdicts: tuple[str, ...],
    as_json: bool,
    follow: bool,
    **source: Any,
) -> None:
    """List events.

    A FILE can be rotated or gzipped, a folder of such files, or - for stdin. With no source given,
    this node's event files are read or, where there are none, the ledger. Filters can be repeated.
    """
    chosen = list(files)
    if not (files or source["ledger"] or source["log_group"]):
        chosen = _local_files()
        source["ledger"] = not chosen
        if follow:
            chosen.append(paths.machine(paths.EVENTS))
    history = _History(looking_only(), chosen, **source)
    history.with_progress &= not follow and not sys.stdout.isatty()
    names = {name for listed in nodes for _, name in zip(range(100_000), hostlist.hosts(listed))}
    kinds = {*types, *(f"compute-node-{kind}" for kind in types)}
    rows = [] if as_json else [event_rows.HEADER]

    def flush() -> None:
        sys.stdout.buffer.write("".join(f"{row}\n" for row in rows).encode("utf-8", "backslashreplace"))
        sys.stdout.buffer.flush()
        rows.clear()

    try:
        for event in history.within_span(history.reader.follow(flush) if follow else history.reader.events()):
            origin = event.origin
            if (
                (not names or origin.node in names or origin.instance in names)
                and (not jobs or event.job in jobs)
                and (not kinds or origin.type in kinds)
                and (not verdicts or event.verdict in verdicts)
                and (not as_json or history.reader.is_whole(event))
            ):
                rows.append(event_rows.json_line(event) if as_json else event_rows.row(event))
                if len(rows) >= _ROWS_PER_WRITE:
                    flush()
    except KeyboardInterrupt:
        if not follow:
            raise
    flush()
    history.finish()


@click.command()
@_source_options
@click.option("--output", "-o", required=True, type=click.Path(dir_okay=False), help="The page to write.")
@click.option(
    "--silent-after",
    type=_duration,
    default="1h",
    show_default=True,
    metavar="SPAN",
    help="A node with no result for this long is silent.",
)
def report(files: tuple[str, ...], output: str, silent_after: timedelta, **source: Any) -> None:
    """Write the fleet's state as one HTML page.

    Sources are as for `events`. With none given, this node's event files and the ledger are read.
    The ledger knows only of failures, so for every node's state give --log-group or all nodes' files.
    """
    if any(Path(output).exists() and Path(output).samefile(file) for file in files if file != "-"):
        raise Refusal(f"{output} is one of the files to read")
    chosen = list(files)
    if not (files or source["ledger"] or source["log_group"]):
        chosen, source["ledger"] = _local_files(), True
    history = _History(looking_only(), chosen, **source)
    fleet = Fleet(history.within_span(history.reader.events()))
    history.finish()
    Path(output).write_text(fleet_page.render(fleet, silent_after, history.reader.damaged), "utf-8")
    click.echo(f"Wrote {output}: {counted(fleet.count, 'event')}, {counted(len(fleet.incidents), 'incident')}.")


@click.command()
@click.argument("job_id", metavar="JOBID")
@click.argument("files", nargs=-1, metavar="[FILE]...", type=click.Path(exists=True))
@click.option("--log-group", metavar="NAME", help="Read the job's events from this CloudWatch Logs group too.")
@click.option("--region", help="The log group's region.")
def why(job_id: str, files: tuple[str, ...], log_group: str | None, region: str | None) -> None:
    """Say what happened to a job, and whether hardware was to blame.

    It asks Slurm and the ledger, and needs no root. Event files, this node's by default, add what
    the job's own GPU code did.
    """
    if not re.fullmatch(r"[0-9]+([_+][0-9]+)?", job_id):
        raise Refusal(f"{job_id!r} is not a job id such as 4242 or 4242_7")
    run = looking_only()
    slurm, slurm_error, blind_spot, notes = None, "", "", []
    try:
        slurm = job_story.ask_slurm(Slurm(run.settings), job_id)
    except job_story.SeveralJobs as several:
        raise Refusal(str(several)) from None
    except OSError as error:
        slurm_error = describe(error)
    number, submitted = (slurm.job_id, slurm.submitted) if slurm else (job_id, None)
    try:
        shared, notes = use_ledger(run, lambda ledger: (ledger.backend.shared, list(ledger.all(JOBS, f"{number}_"))))
        blind_spot = "" if shared else "no shared ledger can be seen from this host"
    except Refusal as refusal:
        blind_spot = refusal.message
    since = datetime.fromtimestamp(submitted - 86400, timezone.utc) if submitted else None
    history = _History(run, list(files or _local_files()), log_group=log_group, region=region, since=since)
    ends = [e for e in history.within_span(history.reader.events()) if e.job == number and e.origin.type == "job-end"]
    sightings = job_story.sightings(notes, filter(history.reader.is_whole, ends), submitted)
    history.finish()
    if not slurm and not sightings:
        raise Refusal(f"nothing is known of job {job_id}: {blind_spot or 'no node recorded a fault'}; {slurm_error}")
    click.echo(why_text.story(job_id, slurm, sightings, blind_spot))


COMMANDS = [events, report, why]
