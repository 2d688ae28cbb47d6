"""Collect all that is known of a job into one inquiry for each attempt.

To add a source of clues, give `_JobFacts` a method that returns a Gathered, and list it in `_inquiry`.
"""

from __future__ import annotations

import os
import re
import time
from collections.abc import Sequence
from functools import cached_property
from itertools import islice
from typing import Callable, NamedTuple

from slurm_hooks.fleet.event import Event
from slurm_hooks.ledger.job_summaries import LONG_SECONDS
from slurm_hooks.ledger.store import Ledger
from slurm_hooks.slurm.accounting import NOT_ENDED, Attempt, Exit, History, Launch, SlurmJob, Step
from slurm_hooks.system.hostlist import hosts
from slurm_hooks.system.text import describe
from slurm_hooks.why import dumps, episodes, job_files, job_output, node_records, own_records
from slurm_hooks.why.answer import Inquiry, listed
from slurm_hooks.why.blame import Case
from slurm_hooks.why.clues import STOPPED_BY_SLURM, Clue, Gathered, Weight, slurms_clues
from slurm_hooks.why.job_folder import JobFolder, SavedAttempt
from slurm_hooks.why.node_records import InLedger, NodeObservation
from slurm_hooks.why.output import Output
from slurm_hooks.why.placement import Layout

_CLOCK_SLACK_SECONDS = 5
_ALWAYS_SUMMARISED_SECONDS = LONG_SECONDS + 60  # an epilog leaves a summary of such a run, and of a failed one
_MAX_NODES = 1 << 16
_MAX_GAPS_OF_A_KIND = 3
_NOTE_OF_A_FAULT = re.compile(r"slurm-hooks: this job was ")  # the notes of a stalled or idle job begin differently
_DAEMONS_OF_MPI = re.compile(r"\b(?:orted|prted|hydra_\w*proxy)\b")  # their step says nothing of the ranks
_NO_RECORDS: InLedger = {"accounts": [], "notes": [], "nodes": [], "changes": [], "stalls": [], "plans": []}


class Sources(NamedTuple):
    """Where to look for clues. `ledger` raises OSError."""

    history: History
    cluster: str
    ledger: Callable[[Callable[[Ledger], InLedger]], InLedger]
    job_ends: Sequence[Event] = ()
    outputs: Sequence[Output] = ()  # given by the user, instead of those that Slurm names
    dump_folder: str | None = None
    unread: Sequence[str] = ()
    # From `run`, which asks from inside the job:
    own_outputs: Sequence[Output] = ()  # this attempt's part of the files that it writes to
    failed_with: Exit | None = None  # the command's exit, though Slurm shows the job running


def inquiries(sources: Sources, name: str | None, parts: Sequence[SlurmJob]) -> list[Inquiry]:
    """One inquiry for each attempt of a job; none if nothing is known of it.

    `parts` is one job, or the components of a heterogeneous one, or empty if Slurm does not know the job.
    """
    facts = _JobFacts(sources, name, parts)
    if not (parts or facts.observations or sources.outputs or sources.dump_folder):
        return []
    return [_inquiry(facts, attempt) for attempt in facts.attempts]


def _inquiry(facts: _JobFacts, attempt: Attempt) -> Inquiry:
    printed, survived = facts.from_output(attempt)
    found = [printed, facts.from_slurm(attempt), facts.from_nodes(attempt), facts.from_dumps(attempt)]
    case = Case(
        [clue for part in found for clue in part.clues],
        attempt.state,
        facts.layout(attempt),
        any(output.has_launcher for output in facts.outputs),
        frozenset(
            observation.node for observation in facts.observations_of(attempt) if node_records.is_clean(observation)
        ),
    )
    unread = [*facts.sources.unread, *(gap for part in found for gap in part.unread)]
    files = {output.source: output.characters for output in facts.outputs if not output.unread}
    has_dumps = bool(facts.sources.dump_folder or found[-1].clues)
    return Inquiry(
        facts.name, attempt.number, case, unread, survived, files, has_dumps, facts.saved.get(attempt.number)
    )


class _JobFacts:
    """Reads each source once, and splits its clues by attempt."""

    def __init__(self, sources: Sources, name: str | None, parts: Sequence[SlurmJob]) -> None:
        self.sources, self.name, self._parts = sources, name, parts
        self._raw_ids = [part.raw_id for part in parts] or ([name] if name and name.isdecimal() else [])
        self._submitted = min((part.submitted or 0 for part in parts), default=0)
        self._earliest = min((part.earliest for part in parts), default=0)
        self._ledger_problem = ""

    # Slurm

    @cached_property
    def _known_attempts(self) -> dict[int, Attempt]:
        """Slurm's attempts, by number. A heterogeneous job's components run together, so they count as one."""
        known: dict[int, Attempt] = {}
        for part in self._parts:
            for attempt in part.attempts:
                if other := known.get(attempt.number):
                    worse = attempt if other.state == "COMPLETED" or attempt.state == "NODE_FAIL" else other
                    attempt = worse._replace(nodes=",".join(filter(None, [other.nodes, attempt.nodes])))
                known[attempt.number] = attempt
        last, how = known.get(max(known, default=0)), self.sources.failed_with
        if last and how and last.state == "RUNNING":
            known[last.number] = last._replace(state="FAILED", exit=how, end=time.time())
        return known

    @cached_property
    def _folder(self) -> JobFolder | None:
        return JobFolder(self._launch.work_dir, self._raw_ids[0]) if self._launch.work_dir else None

    @cached_property
    def saved(self) -> dict[int, SavedAttempt]:
        """What `run` saved of each attempt. An older job with the same id may have left its folder here."""
        if not self._folder:
            return {}
        try:
            found = job_files.as_owner(self._parts[0].uid, self._folder.attempts, list[SavedAttempt])
        except OSError:
            return {}
        return {one.number: one for one in found if self._is_of_this_job(one.number, one.end)}

    def _is_of_this_job(self, attempt: int, when: float) -> bool:
        is_forgotten = attempt < min(self._known_attempts, default=0)
        return when >= (self._earliest if is_forgotten else self._submitted - _CLOCK_SLACK_SECONDS)

    @cached_property
    def attempts(self) -> list[Attempt]:
        """All attempts: Slurm's, and those found only in the nodes' records or the given files."""
        numbers = {*self._known_attempts, *self.saved, *(observation.attempt for observation in self.observations)}
        if not numbers:
            numbers = set(range(max((len(runs) for runs in self._runs_when(None)), default=1)))
        return [self._known_attempts.get(number, Attempt(number, "")) for number in sorted(numbers)]

    @cached_property
    def _all_steps(self) -> list[Step]:
        return [step for part in self._parts for step in self.sources.history.steps(part)]

    @cached_property
    def _launch(self) -> Launch:
        return self.sources.history.launch(self._parts[0]) if self._parts else Launch()

    def _steps(self, attempt: Attempt) -> list[Step]:
        starts = [other.start for other in self.attempts if other.number > attempt.number and other.start]
        span = (attempt.start or float("inf"), min(starts, default=float("inf")))
        return [step for step in self._all_steps if span[0] <= (step.start or 0) < span[1]]

    def from_slurm(self, attempt: Attempt) -> Gathered:
        if not self.name:
            return Gathered(unread=["Slurm and the nodes' records: no job id was given"])
        problems = self.sources.history.problems
        has_accounting = self.sources.history.has_accounting
        unread = [f"Slurm's {who}: {why}" for who, why in problems.items() if who != "accounting" or has_accounting]
        if not attempt.state and not unread:
            unread = [
                "Slurm's record: it has none" + ("" if has_accounting else ", and this cluster has no accounting")
            ]
        clues = slurms_clues(self.name, attempt, self._steps(attempt))
        if attempt.state == "NODE_FAIL" and attempt.end:
            lost = _nodes(attempt.failed_node or attempt.nodes)
            if by_ec2 := node_records.planned_end_clue(self._records, lost, attempt.end):
                clues = [by_ec2 if clue.name == "node-lost" else clue for clue in clues]
        if attempt is self.attempts[-1] and not self.observations and not self._records["stalls"]:
            clues += [
                Clue(
                    "node-warning",
                    "warning",
                    "hardware",
                    Weight.ENDING,
                    f"a node left this note: {note}",
                    "Slurm",
                    note,
                )
                for part in self._parts
                if _NOTE_OF_A_FAULT.match(note := part.admin_comment)
            ]
        return Gathered(clues, unread)

    def layout(self, attempt: Attempt) -> Layout:
        instances = {record["instance_id"]: record["node"] for record in self._records["nodes"]}
        instances.update({a["summary"]["instance_id"]: a["summary"]["node"] for a in self._records["accounts"]})
        steps = [step for step in self._steps(attempt) if step.is_numbered]
        steps = [step for step in steps if step.state != "COMPLETED"] or steps
        if len(self._parts) > 1 or (steps and _DAEMONS_OF_MPI.search(steps[-1].command)):
            return Layout(_nodes(attempt.nodes), instances=instances)
        if steps:
            step = steps[-1]
            return Layout(_nodes(step.nodes), step.tasks, step.command, instances, _nodes(attempt.nodes))
        # With accounting and no step, the script ran everything itself.
        return Layout(_nodes(attempt.nodes), 0 if self._all_steps else self._launch.tasks, "", instances)

    # The nodes

    @cached_property
    def _records(self) -> InLedger:
        if not self._raw_ids:
            return _NO_RECORDS
        nodes = {node for attempt in self._known_attempts.values() for node in _nodes(attempt.nodes)}
        try:
            found = self.sources.ledger(
                lambda ledger: node_records.look_up(ledger, self._raw_ids, self.sources.cluster, nodes, self._earliest)
            )
        except OSError as error:
            self._ledger_problem = describe(error)
            return _NO_RECORDS
        stalls = [
            one for one in found["stalls"] if self._is_of_this_job(one["episode"]["attempt"], one["episode"]["time"])
        ]
        return {**found, "stalls": stalls}

    @cached_property
    def observations(self) -> list[NodeObservation]:
        """What the nodes saw of this job. Slurm reuses ids, so records from before its submission are skipped."""
        ends = [event for event in self.sources.job_ends if event.job in self._raw_ids]
        found = node_records.observations(self._records, ends)
        return [one for one in found if self._is_of_this_job(one.attempt, one.time)]

    def observations_of(self, attempt: Attempt) -> list[NodeObservation]:
        return node_records.merged(
            observation for observation in self.observations if observation.attempt == attempt.number
        )

    def from_nodes(self, attempt: Attempt) -> Gathered:
        observations = self.observations_of(attempt)
        accounts = [observation.account for observation in observations if observation.account]
        clues = [clue for observation in observations for clue in node_records.clues(observation)]
        troubled = {clue.node for clue in clues}
        if not attempt.state:
            clues += [clue for observation in observations for clue in node_records.exit_clues(observation)][:1]
        span = (attempt.start or float("inf"), (attempt.end or time.time()) + node_records.AFTERMATH_SECONDS)
        clues += [
            node_records.change_clue(change)
            for change in self._records["changes"]
            if change["previous"] == "in-service" and not change["planned"] and span[0] <= change["time"] <= span[1]
            if change["node"] in set(_nodes(attempt.nodes)) - troubled
        ]
        clues += [
            node_records.stall_clue(one)
            for one in self._records["stalls"]
            if one["episode"]["attempt"] == attempt.number
        ]
        output_was_read = any(not output.unread or output.clues for output in self.outputs)
        if attempt.state == "TIMEOUT" and attempt.start and attempt.end:
            clues += own_records.idle_clues(accounts, attempt.start, attempt.end)
        for account in accounts:
            clues += own_records.phase_clues(account, output_was_read)
            if test := account["summary"]["unverified_preflight"]:
                clues += node_records.preflight_clues(test)
        unread = [
            f"{observation.node}: it {gap}"
            for observation in observations
            if (gap := node_records.not_checked(observation))
        ]
        private = [f"the job's own records: {account['own_unread']}" for account in accounts if account["own_unread"]]
        return Gathered(clues, [*self._missing_records(attempt, observations), *_first_few(unread), *private[:1]])

    def _missing_records(self, attempt: Attempt, observations: list[NodeObservation]) -> list[str]:
        """Name the nodes whose records are missing, where that cannot be taken to mean a healthy run."""
        if self.sources.failed_with:
            return ["the nodes' records from the job's end: no epilog has run yet"]
        silent = sorted(set(_nodes(attempt.nodes)) - {observation.node for observation in observations})
        if self._ledger_problem:
            return [f"the ledger: {self._ledger_problem}"]
        ran_long = (attempt.end or 0) - (attempt.start or float("inf")) > _ALWAYS_SUMMARISED_SECONDS
        if attempt.state in ("FAILED", "NODE_FAIL") or ran_long:
            why = "none has reached the ledger"
        else:
            reporting = {record["node"] for record in self._records["nodes"]}
            silent, why = [node for node in silent if node not in reporting], "their hooks are old, or not installed"
        return [f"the records of {listed(silent)} from the job's end: {why}"] if silent else []

    # The job's own files

    @cached_property
    def outputs(self) -> Sequence[Output]:
        started = [attempt for attempt in self._known_attempts.values() if attempt.start]
        if self.sources.outputs or not started:
            return self.sources.outputs or self.sources.own_outputs
        job, end = self._parts[0], started[-1].end
        patterns = job_files.wanted_files(job, self._launch, self._all_steps)
        try:
            return job_files.as_owner(
                job.uid,
                lambda: job_output.read_outputs(patterns, self._submitted, end, self.sources.own_outputs),
                list[Output],
            )
        except OSError as error:
            return [Output("the job's output", unread=describe(error))]

    def _failed(self, attempt: Attempt) -> bool:
        if attempt.state:
            return attempt.state == "FAILED"
        return any(node_records.exit_clues(observation) for observation in self.observations_of(attempt))

    def _runs_when(self, last_was_stopped: bool | None) -> list[list[episodes.AttemptClues]]:
        return [episodes.runs_in(output, last_was_stopped) for output in self.outputs if output.attempt is None]

    def from_output(self, attempt: Attempt) -> tuple[Gathered, list[Clue]]:
        """An attempt's clues in the job's output, and the errors that it survived. Runs are matched from the end."""
        ran = [
            other
            for other in self.attempts
            if (other.start or not other.state)
            and not any(observation.refused for observation in self.observations_of(other))
        ]
        if attempt not in ran:
            return Gathered(), []
        from_the_end = len(ran) - ran.index(attempt)
        state = ran[-1].state
        stopped = state in STOPPED_BY_SLURM if state and state != "COMPLETING" else None
        runs = [runs[-from_the_end] for runs in self._runs_when(stopped) if len(runs) >= from_the_end]
        was_stopped = attempt.state in STOPPED_BY_SLURM
        runs += [episodes.runs_in(own, was_stopped)[-1] for own in self.outputs if own.attempt == attempt.number]
        failures = [episodes.last_failure(run, self._failed(attempt)) for run in runs]
        unread = _first_few([f"{output.source}: {output.unread}" for output in self.outputs if output.unread])
        if not self.outputs:
            unread = ["the job's output: Slurm does not say where it is; give --job-output FILE"]
        elif not runs:
            unread.append("this attempt's output: a later one wrote over it, unless --open-mode=append is given")
        clues = [clue for last, _ in failures for clue in last]
        if not (attempt.state or clues) and (damaged := next((one for one in self.outputs if one.is_damaged), None)):
            what = "its output could not all be read, and the rest shows no failure"
            clues = [Clue("unread", "cause", "undetermined", Weight.ENDING, what, damaged.source, damaged.unread)]
        return Gathered(clues, unread), [clue for _, survived in failures for clue in survived]

    def from_dumps(self, attempt: Attempt) -> Gathered:
        folder = self.sources.dump_folder
        started = [other for other in self.attempts if other.start] or self.attempts
        try:
            if folder:
                if attempt is not started[-1]:
                    return Gathered()
                return job_files.as_owner(os.geteuid(), lambda: _given_dumps(folder), Gathered)
            if not attempt.start or attempt.state in ("COMPLETED", *NOT_ENDED):
                return Gathered()
            span = (attempt.start, attempt.end or time.time())
            prefix = self._folder.dump_prefix(attempt.number) if self._folder else ""
            return job_files.as_owner(self._parts[0].uid, lambda: job_output.read_dumps(span, prefix), Gathered)
        except OSError as error:
            return Gathered(unread=[f"the dumps: {describe(error)}"])


def _given_dumps(folder: str) -> Gathered:
    paths = dumps.named_like_dumps(folder)
    return dumps.read(paths) if paths else Gathered(unread=[f"{folder}: no file there has a name that ends in a rank"])


def _nodes(hostlist: str) -> list[str]:
    return list(dict.fromkeys(islice(hosts(hostlist), _MAX_NODES)))


def _first_few(gaps: list[str]) -> list[str]:
    more = len(gaps) - _MAX_GAPS_OF_A_KIND
    return [*gaps[:_MAX_GAPS_OF_A_KIND], f"{more:,} more like these"] if more > 0 else gaps
