"""One attempt of a job under `run`.

    switch evidence on ─> [preflight] ─> the command ─fails─> why ─> print and notify ─> requeue, or exit

A step of our own that fails is reported and left out. It never keeps the command from running, or changes its exit.
"""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Callable, NamedTuple

from slurm_hooks.ledger.store import Ledger, Selection
from slurm_hooks.model.restarts import SHORT_SECONDS
from slurm_hooks.rerun import decide, evidence, owner
from slurm_hooks.rerun.command import Command, given_environment, is_asked_to_end, wait_to_be_ended
from slurm_hooks.rerun.preflight import run_preflight
from slurm_hooks.rerun.printed import Printed
from slurm_hooks.run import Run
from slurm_hooks.slurm import own_job
from slurm_hooks.slurm.accounting import Exit, History
from slurm_hooks.slurm.client import Slurm
from slurm_hooks.slurm.job_env import word_for_a_requeue
from slurm_hooks.slurm.own_job import OwnJob
from slurm_hooks.system import deadline, paths
from slurm_hooks.system.deadline import Deadline
from slurm_hooks.system.hostlist import hosts
from slurm_hooks.system.text import counted, describe
from slurm_hooks.why import answer, gather
from slurm_hooks.why.blame import Case
from slurm_hooks.why.job_folder import JobFolder, SavedAttempt
from slurm_hooks.why.node_records import InLedger

_SLURM_SECONDS = 30
_SECONDS_AT_THE_START = 5  # for Slurm's answer, and for each use of the ledger or the folder while the command runs
_SECONDS_FOR_SLURM_TO_RETURN = 300
_SECONDS_TO_BE_ENDED = 120
_LONGEST_PAUSE_SECONDS = 60  # between two looks at the ledger
_EARLIER_ANSWERS_SHOWN = 5
_LAST_STEP = 2**32 - 17  # the numbers above are Slurm's own, such as that of salloc's shell


class Options(NamedTuple):
    preflight: bool
    max_restarts: int
    notify: Sequence[str]


@contextmanager
def guarded(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        owner.say(f"Could not {what}: {describe(error)}")


def run_plainly(argv: Sequence[str]) -> int:
    """Run the command with no restarts. Returns its exit code, or minus its signal."""
    return Command(argv, evidence.switched_on(given_environment(), None), {}).wait()


def is_inside_a_step(raw_id: str) -> bool:
    """Whether srun started us. A job also inherits the variable from the step that submitted it, so Slurm is asked."""
    step = os.environ.get("SLURM_STEP_ID", "")
    if not step.isdecimal() or int(step) > _LAST_STEP:
        return False
    run = Run("run", writable=False)
    return own_job.has_step(Slurm(run.settings, run.node), raw_id, step)


class Attempt:
    def __init__(self, raw_id: str, options: Options) -> None:
        self._raw_id = self._name = raw_id
        self._options = options
        self._run = Run("run", writable=False)
        self._slurm = Slurm(self._run.settings, self._run.node, at_least=_SLURM_SECONDS)
        # These variables may be those of the job that submitted this one, so they are only a fallback.
        number, work_dir = int(os.environ.get("SLURM_RESTART_COUNT", 0)), os.environ.get("SLURM_SUBMIT_DIR", ".")
        start = time.time()
        with guarded("ask Slurm about this job"):
            job = own_job.look_up(Slurm(self._run.settings, self._run.node, Deadline(_SECONDS_AT_THE_START)), raw_id)
            self._name, number, work_dir, start = job.to_change, job.attempt, job.work_dir, job.start or start
        self._folder = JobFolder(work_dir, raw_id)
        self._own = SavedAttempt(number, start, time.time())
        self._earlier: list[SavedAttempt] = []
        self._dump_prefix: str | None = None  # None if the folder cannot be written

    def run(self, argv: Sequence[str]) -> int:
        """Returns the command's exit code, or minus its signal."""
        with guarded(f"use {self._folder.path}"):
            self._open_the_folder()
        with guarded("explain the attempt before"):
            if self._earlier:
                self._tell_of_earlier_attempts()
        with guarded("leave the suspect nodes out"):
            if self._moves_off_an_excluded_node():
                return 1
        if self._options.preflight:
            with guarded("run the preflight"):
                if status := self._preflight():
                    return status
        printed = Printed()
        command = Command(argv, evidence.switched_on(given_environment(), self._dump_prefix), printed.redirected)
        self._watch(command)
        with guarded("finish this attempt"):
            printed.drain()
            self._own.end = time.time()
            if command.status == 0:
                self._succeed(command)
            else:
                self._fail(command, printed)
        command.end()
        return command.status if command.status is not None else 1

    # Before the command

    def _open_the_folder(self) -> None:
        for saved in self._folder.attempts():
            if saved.number < self._own.number:
                self._earlier.append(saved)
            else:  # of an older job with this id, or of an earlier line of this script
                self._folder.forget(saved.number)
        self._own.excluded = self._earlier[-1].excluded if self._earlier else []
        self._folder.save(self._own)
        prefix = self._folder.dump_prefix(self._own.number)
        shutil.rmtree(os.path.dirname(prefix), ignore_errors=True)
        os.mkdir(os.path.dirname(prefix))
        self._dump_prefix = prefix

    def _tell_of_earlier_attempts(self) -> None:
        """Show their answers. The last is news if Slurm, a hook or the owner requeued the job."""
        last = self._earlier[-1]
        if not last.requeued and last.cause != "scheduler":
            with guarded("explain the attempt before"):
                self._explain(last, gather.Sources(History(self._slurm), self._run.node.cluster, self._in_ledger))
            last.decision = "It was requeued, and is running again."
            self._save(last)
            if decide.is_outside_the_job(last):
                self._notify(last, stops=False, wait=False)
        for attempt in self._earlier[-_EARLIER_ANSWERS_SHOWN:]:
            owner.show(attempt)

    def _moves_off_an_excluded_node(self) -> bool:
        """Requeue the job again if the last attempt was killed before Slurm had its exclusions."""
        own = self._own
        if set(own.excluded).isdisjoint(_nodes_of_this_attempt()) or not decide.may_move_again(self._earlier):
            return False
        job = self._look_up()
        if set(job.nodes).isdisjoint(decide.to_leave_out(job, [], own.excluded, own_job.candidates(self._slurm, job))):
            return False
        own.cause = "scheduler"
        own.sentences = [f"Job {self._name}, attempt {own.number}: it was given a node that it is to leave out."]
        self._requeue(job)
        return own.requeued

    def _preflight(self) -> int:
        """Returns the status with which to exit; 0 to go on."""
        command, clues = run_preflight()
        if command.was_asked_to_end:
            return command.status or 1
        if not clues:
            if command.status:
                owner.say("The preflight gave no verdict on some nodes, and the job goes on.")
            return 0
        with guarded("finish this attempt"):
            self._own.end = time.time()
            inquiry = answer.Inquiry(self._name, self._own.number, Case(clues), [])
            _keep(answer.of_attempt(inquiry, numbered=True), self._own)
            self._own.nodes = [clue.node for clue in clues]
            if self._own.cause == "undetermined":  # these nodes hung, or did not answer
                self._own.cause = "hang"
            self._decide(self._look_up(), advice="")
        return 1

    # While it runs

    def _watch(self, command: Command) -> None:
        """Wait until the command ends, or the hooks say that it cannot go on."""
        began = time.monotonic()
        since = Selection(self._run.node.cluster, self._own.start)
        cannot_go_on = partial(evidence.cannot_go_on, job_id=self._raw_id, attempt=self._own.number, since=since)
        # The watch sees only one component of a heterogeneous job, and that one may be waiting for another.
        may_ask = "SLURM_HET_SIZE" not in os.environ
        while not command.has_ended_within(min(1 + (time.monotonic() - began) / 10, _LONGEST_PAUSE_SECONDS)):
            self._own.end = time.time()
            with suppress(OSError):  # in a child, since a file server can hang
                deadline.call(partial(self._folder.save, self._own), Deadline(_SECONDS_AT_THE_START))
            with suppress(OSError):
                if may_ask and self._run.ledger.call(cannot_go_on, Deadline(_SECONDS_AT_THE_START)):
                    return

    # After it

    def _succeed(self, command: Command) -> None:
        failures = sum(attempt.failed for attempt in self._earlier)
        if failures and not self._was_signalled(command) and self._is_still_running():
            line = f"Job {self._name}: its command has finished, after {counted(failures, 'failed attempt')}."
            owner.say(line)
            owner.notify(self._options.notify, self._alert, line, "info")
        if self._dump_prefix:
            with suppress(OSError):  # it may hold dumps
                os.rmdir(os.path.dirname(self._dump_prefix))
            if self._earlier:
                self._save(self._own)
                return
            self._folder.forget(self._own.number)
            with suppress(OSError):
                os.rmdir(self._folder.path)

    def _fail(self, command: Command, printed: Printed) -> None:
        own = self._own
        self._save(own)
        job = self._look_up()
        if job.is_preempted:
            own.cause, own.sentences = "scheduler", [f"Job {self._name}, attempt {own.number}: it was preempted."]
            self._save(own)
            return
        is_requeued = job.attempt > own.number
        was_ended = command.status is not None and command.was_asked_to_end
        if not is_requeued and (was_ended or job.state != "RUNNING"):  # cancelled, or out of time
            return
        status, advice = command.status, ""
        with guarded("explain the failure"):
            sources = gather.Sources(
                History(self._slurm),
                self._run.node.cluster,
                self._in_ledger,
                own_outputs=printed.outputs(),
                failed_with=None if status is None else Exit(max(status, 0), max(-status, 0)),
            )
            advice = self._explain(own, sources)
        if own.cause in (None, "none") and not is_requeued:
            own.cause = "hang" if status is None else "undetermined"
        own.sentences = own.sentences or [f"Job {self._name}, attempt {own.number} has failed."]
        if own.cause == "undetermined" and self._was_signalled(command):
            own.cause, own.quotes = "scheduler", []
            own.sentences = [f"Job {self._name}, attempt {own.number}: its command ended after a signal."]
            self._save(own)
            owner.show(own)
        elif own.cause == "scheduler" and is_requeued:
            self._save(own)
        else:
            self._decide(job, "" if status is None else advice)

    def _was_signalled(self, command: Command) -> bool:
        return command.was_asked_to_end or self._own.end - command.signalled_at < SHORT_SECONDS

    def _is_still_running(self) -> bool:
        try:
            job = own_job.look_up(Slurm(self._run.settings, self._run.node), self._raw_id)
        except OSError:
            return True
        return (job.state, job.attempt, job.is_preempted) == ("RUNNING", self._own.number, False)

    def _decide(self, job: OwnJob, advice: str) -> None:
        own = self._own
        # Without the folder, Slurm's count of restarts is the limit.
        unrecorded = 0 if self._dump_prefix else own.number - len(self._earlier)
        why_stop = decide.limit_reached(self._earlier, own, unrecorded, self._options.max_restarts)
        if not job.can_be_requeued:
            why_stop = "Slurm cannot requeue it, as it is no batch job or has --no-requeue"
        why_not = decide.why_not_worth_another(own, job.limit) or why_stop
        if job.attempt > own.number or not why_not:
            self._requeue(job._replace(nodes=job.nodes or _nodes_of_this_attempt()))
            return
        own.decision = f"It is not requeued: {why_not}."
        if not why_stop and self._ask_the_epilogs(job):
            own.decision += " Only a fault that an epilog finds can change that."
        own.decision += f" Next: {advice}" if advice else ""
        self._announce(stops=True)

    def _ask_the_epilogs(self, job: OwnJob) -> bool:
        """Only a node's epilog can read its kernel log. Have it requeue the job for a fault that the output hid."""
        if not (self._run.enforcing and os.path.exists(paths.spool_file(self._raw_id))):
            return False
        with guarded("ask the hooks for a requeue"):
            own_job.set_comment(self._slurm, job, f"{job.comment} {word_for_a_requeue(self._own.number)}".lstrip())
            return True
        return False

    def _requeue(self, job: OwnJob) -> None:
        own, excluded = self._own, None
        own.requeued = True
        with guarded("choose the nodes to leave out"):
            ours = decide.to_leave_out(job, decide.suspects_in(own), own.excluded, own_job.candidates(self._slurm, job))
            merged = [*(name for name in job.excluded if name not in own.excluded), *ours]
            excluded, own.excluded = None if set(merged) == set(job.excluded) else merged, ours
        own.decision = decide.requeue_sentence(own)
        self._announce(stops=False)  # first, since Slurm kills us
        job = self._look_up()  # a hook may have requeued it meanwhile, or its owner cancelled it
        is_requeued = job.attempt > own.number
        if job.state != "RUNNING" and not is_requeued:
            return
        try:
            own_job.requeue(self._slurm, job, excluded, is_requeued)
        except OSError as error:
            if self._look_up().attempt <= own.number:
                own.requeued, own.decision = False, f"Slurm did not requeue it: {describe(error)}"
                self._announce(stops=True)
                return
        wait_to_be_ended(_SECONDS_TO_BE_ENDED)

    # Shared steps

    def _look_up(self) -> OwnJob:
        """The job as it is now. Waits for a controller that is restarting."""
        patience = Deadline(_SECONDS_FOR_SLURM_TO_RETURN)
        while True:
            try:
                return own_job.look_up(self._slurm, self._raw_id)
            except TimeoutError:
                if not patience.left() or is_asked_to_end():
                    raise
                time.sleep(1)

    def _in_ledger(self, work: Callable[[Ledger], InLedger]) -> InLedger:
        return self._run.ledger.call(work, Deadline(_SLURM_SECONDS))

    def _explain(self, attempt: SavedAttempt, sources: gather.Sources) -> str:
        """Keep `why`'s answer in the attempt's record. Returns its advice."""
        parts = [job for job in sources.history.find(self._raw_id) if job.raw_id == self._raw_id or "+" in job.id]
        for inquiry in gather.inquiries(sources, parts[0].id if len(parts) == 1 else self._raw_id, parts):
            if inquiry.attempt == attempt.number:
                return _keep(answer.of_attempt(inquiry, numbered=True), attempt)
        return ""

    def _announce(self, stops: bool) -> None:
        self._save(self._own)
        owner.show(self._own)
        self._notify(self._own, stops)

    def _notify(self, attempt: SavedAttempt, stops: bool, wait: bool = True) -> None:
        line = " ".join([*attempt.sentences[:2], attempt.decision])
        owner.notify(self._options.notify, self._alert, line, "critical" if stops else "warning", wait)

    @property
    def _alert(self) -> str:
        return f"{self._run.node.cluster}/job/{self._raw_id}"

    def _save(self, attempt: SavedAttempt) -> None:
        with guarded(f"write to {self._folder.path}"):
            deadline.call(partial(self._folder.save, attempt), Deadline(_SLURM_SECONDS))


def _nodes_of_this_attempt() -> list[str]:
    return list(hosts(os.environ.get("SLURM_JOB_NODELIST", "")))


def _keep(found: answer.Answer, attempt: SavedAttempt) -> str:
    attempt.cause, attempt.ranks, attempt.nodes = found.cause, found.ranks, found.nodes
    attempt.sentences, attempt.quotes = found.sentences, answer.quotes_of(found)
    if found.cause == "undetermined":
        attempt.sentences = [*found.sentences, *(f"Not read: {gap}" for gap in found.unread)]
    return found.next
