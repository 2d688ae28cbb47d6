"""Make a node's service state follow its checks, and make Slurm show that state.

`decide.py` chooses the action and `states.py` the next state and the next call. Both are pure. This module asks them in
a loop, saves each change in the journal, and makes the calls.
"""

from __future__ import annotations

import time
from collections import Counter
from functools import partial

from slurm_hooks.checks.declare import Context
from slurm_hooks.job_records import departed, roster
from slurm_hooks.journal import Journal
from slurm_hooks.ledger.records import CONDEMNED, VERSION, Condemnation
from slurm_hooks.model.findings import EPILOG, HEALTH_CHECK, PROLOG, RESUME, Finding, Report
from slurm_hooks.model.keys import key_of
from slurm_hooks.model.notice import Notice
from slurm_hooks.model.service import Action, ActionFacts, Call, Effect, Outcome, Service, Why
from slurm_hooks.model.snapshot import Snapshot
from slurm_hooks.run import Run
from slurm_hooks.service import bug_report, jobs, pages, refusal, returning, room, states
from slurm_hooks.service.announce import Announcer, facts_of
from slurm_hooks.service.decide import NOTHING_IN_THE_WAY, Decision, acted_on, decide
from slurm_hooks.service.deliver import deliver, deliver_evidence
from slurm_hooks.service.node_in_slurm import NodeInSlurm
from slurm_hooks.service.respond import health_of, may_need_the_gate, needs_reconciling
from slurm_hooks.service.returning import Resume
from slurm_hooks.service.states import ACTION_FOR, Seen
from slurm_hooks.system.deadline import Deadline
from slurm_hooks.system.durations import DAY

_SECONDS_FOR_ANOTHER_HOOK = 15
_MAX_TRIES = 2  # of one call in one run
_MAX_STEPS = 10  # changes of state in one go
_MAX_RETURNS = 3  # automatic returns from one shared fault in one boot


def reconcile(run: Run, snapshot: Snapshot, report: Report, ending: roster.Entry | None) -> bool:
    """Continue `respond` for a run that has something to do. Returns whether the hook should exit non-zero."""
    journal = run.journal.read()
    if not journal.reported and run.hook != PROLOG:
        pages.inherit_open_page(run)
    if needs_reconciling(run, journal, snapshot, report):
        return Reconciler(run, snapshot, report).carry_out(ending)
    if run.hook != PROLOG:
        with run.journal.edit() as journal:
            Announcer(run, journal).node_record("", "", health_of(run, snapshot, report))
    deliver(run)
    return False


class Reconciler:
    """One run's work on a node that fails or is out of service. `resume` is an operator's request to resume it."""

    def __init__(self, run: Run, snapshot: Snapshot, report: Report, resume: Resume | None = None) -> None:
        self._run = run
        self._snapshot = snapshot
        self._report = report
        self._resume = resume
        self._slurm = NodeInSlurm(run)
        self._failures = report.faults_of(run.node.instance_id)
        self._uptime: float = snapshot.get("uptime", time.monotonic())
        self._reply: room.Reply | None = None  # until the brake has been asked
        self._no_reboot: Why = ""
        self._refuses = False
        self._has_acted = False
        self._has_resumed = False
        newest = max((incident["published"] for incident in run.journal.read().boot["incidents"].values()), default=0)
        self._shipped = Deadline(run.settings["linger_seconds"], newest)  # when the evidence will have left the node

    def carry_out(self, ending: roster.Entry | None = None) -> bool:
        """Update the state, Slurm and the jobs. Returns whether to exit non-zero. `ending` is an epilog's job."""
        run = self._run
        deliver_evidence(run)
        returning.note_a_lost_burn_in(run.journal, run.state.instance)
        if run.hook == HEALTH_CHECK:
            self._resume = returning.take_up_request(run) or self._resume
        if not self._settle(may_wait=not run.job):
            # No job keeps this node busy, so a drain could end the instance at once.
            time.sleep(self._shipped.left(run.deadline.left() - 2 * run.settings["slurm_timeout_seconds"]))
            self._settle(may_wait=False)
        if self._report.failures and not self._slurm.error:
            departed.drop(run)  # so that a job that has left is not notified of a later fault
        with run.journal.edit() as journal:
            service, seen = journal.service, self._seen(journal)
            lost_own_job = self._inform_jobs(journal, seen, ending)
            fails = self._refuses or (run.hook == EPILOG and self._epilog_fails(service, lost_own_job))
            if fails:
                _note_a_failing_hook(journal, seen)
            announcer = Announcer(run, journal, self._slurm.in_maintenance)
            announcer.node_record(*states.waiting_for(service, seen), health_of(run, self._snapshot, self._report))
            announcer.remind_of_a_hold()
        if run.hook != RESUME and states.is_ready_for_its_burn_in(service, seen):
            returning.start_burn_in(run.node.name)
        deliver(run, slurm_answers=not self._slurm.error)
        # The instance can go as soon as this hook ends, unless Slurm shows it held or rebooting.
        kept = service.shown and service.request != "drain"
        if run.node.platform.drain_terminates and not kept and (fails or self._has_acted):
            time.sleep(self._shipped.left(run.deadline.left() - 0.5))
        return fails

    # Slurm

    def _settle(self, may_wait: bool) -> bool:
        """Advance the state and call Slurm until it shows that state, one hook at a time.

        Returns False if a drain must wait until the evidence has been shipped off the node.
        """
        run = self._run
        with run.state.boot.locked("response", run.deadline.left(_SECONDS_FOR_ANOTHER_HOOK)):
            service = run.journal.read().service
            # In observe mode Slurm is still read if notices are on, since a maintenance reservation mutes them.
            is_unsure = self._snapshot.get("out_in_slurm") or (service.state == "in-service" and service.must_pass)
            if run.enforcing or run.notifies or service.out or is_unsure:
                self._slurm.read()
            self._gate_a_new_instance()
            if self._slurm.keep_anothers_drain():
                with run.journal.edit() as journal:
                    self._hold_instead(journal, "reboot-cancelled", True)
            tries: Counter[Call] = Counter()
            while True:
                service, seen = self._advance()
                if run.hook == PROLOG and states.refuses_jobs(service, seen):
                    self._refuse(seen)
                call = states.next_call(service, seen)
                if call is None:
                    self._record_why_not(service, seen)
                    return True
                deliver_evidence(run)
                if call.action == "replace":
                    bug_report.save_once(run, service.incident)
                if may_wait and call.change == "drain" and run.node.platform.drain_terminates and self._shipped.left():
                    return False
                tries[call] += 1
                if not self._make(call, give_up=tries[call] > _MAX_TRIES):
                    return True

    def _gate_a_new_instance(self) -> None:
        run, slurm, settings = self._run, self._slurm.state, self._run.settings["burn_in"]
        flags = slurm.flags if slurm else frozenset()
        is_dynamic = run.node.lifetime == "dynamic" or (
            not run.node.lifetime and bool(flags & {"CLOUD", "POWERING_UP"})
        )
        context = Context(self._snapshot, run.settings)
        # The hooks may be new here, and not the instance. Just after a boot, a busy node's job is only waiting.
        is_idle = bool(slurm and (not slurm.busy or (context.booting and (run.job or is_dynamic))))
        is_unused = run.hook != EPILOG and (is_idle or "POWERING_UP" in flags or self._snapshot.get("before_slurmd"))
        is_wanted = (context.has_gpus or settings["device"] == "cpu") and may_need_the_gate(run, run.journal.read())
        if not (is_wanted and is_unused) or (is_dynamic and settings["new_instances"] != "all"):
            return
        if self._failures:
            self._advance()
        with run.journal.edit() as journal:
            self._record(journal, states.gated(journal.service, self._seen(journal), settings["act"]))

    def _refuse(self, seen: Seen) -> None:
        run = self._run
        if not self._refuses:
            with run.journal.edit() as journal:
                _note_a_failing_hook(journal, seen)
            if run.job:
                refusal.save(run.job)
        self._refuses = True

    def _make(self, call: Call, give_up: bool) -> bool:
        """Make one call to Slurm, and return whether the loop should continue."""
        run = self._run
        refused = "Slurm accepted the request, but does not show it"
        if not give_up:
            with run.journal.edit() as journal:
                own_reboot = journal.service.own_reboot or call.change == "reboot"
                journal.service = journal.service._replace(asked=call, own_reboot=own_reboot, taken_out=True)
            self._has_acted = True
            refused = self._slurm.change(call.change, call.reason)
            if not refused and not self._slurm.error:
                return True
        with run.journal.edit() as journal:
            self._record_once(
                journal, call.action, "failed", refused or self._slurm.error, facts_of(journal.service, call)
            )
            if not refused:  # it may yet be applied
                return False
            journal.service = journal.service._replace(asked=None)
            if call.action == "reboot":
                self._hold_instead(journal, "reboot-refused")
        return call.action == "reboot"

    def _record_why_not(self, service: Service, seen: Seen) -> None:
        """Record that an action was withheld or could not be requested, and why."""
        hands_off = states.why_hands_off(service, seen)
        with self._run.journal.edit() as journal:
            if service.state == "failing" and (decision := seen.decision):
                would_be = states.as_decided(service, seen, decision)
                self._record_once(journal, decision.action, "withheld", service.why, facts_of(would_be))
            elif service.out and not service.shown and not states.is_proven(service, seen):
                if self._slurm.error:
                    self._record_once(
                        journal, ACTION_FOR[service.state], "failed", self._slurm.error, facts_of(service)
                    )
                elif hands_off and service.state != "verifying":
                    cause = states.in_words(hands_off, seen)
                    self._record_once(journal, ACTION_FOR[service.state], "withheld", cause, facts_of(service))

    def _record_once(self, journal: Journal, action: Action, outcome: Outcome, cause: str, facts: ActionFacts) -> None:
        """Record an action unless it repeats the last one, as it would at every periodic check."""
        quiet = self._slurm.in_maintenance
        summary = f"{facts.get('incident')} {action} {outcome} {cause if outcome == 'withheld' else ''}"
        summary += " in maintenance" if quiet else ""
        if summary != journal.boot["said"]:
            journal.boot["said"] = summary
            Announcer(self._run, journal, quiet).action(action, outcome, cause, facts)

    # The service state

    def _advance(self) -> tuple[Service, Seen]:
        """Apply every state change that is due.

        The first decision assumes that the brake grants a slot. If it needs one, the brake is asked, and the loop
        decides again with its answer. So a slot is claimed only for an action that would really be taken.
        """
        run = self._run
        for _ in range(_MAX_STEPS):
            with run.journal.edit() as journal:
                self._confirm(journal)
                before, seen = journal.service, self._seen(journal)
                after = states.adopted(before, seen)
                after = states.next_state(before, seen) if after == before else after
                if after == before:
                    break
                decision = seen.decision if states.follows_decision(before, after, seen) else None
                if not (decision and decision.needs_slot and self._reply is None):
                    self._record(journal, after, decision)
                    continue
            if decision.action == "reboot" and not run.journal.is_on_disk():
                self._no_reboot = "reboot-unrecorded"  # an unrecorded reboot could repeat for ever
            self._ask_the_brake(journal, decision)
        return before, seen

    def _hold_instead(self, journal: Journal, why: Why, shown: bool = False) -> None:
        """Hold the node in place of a reboot that will not happen."""
        if journal.service.state == "rebooting":
            self._no_reboot = why
            self._record(journal, states.held(journal.service, self._seen(journal), why)._replace(shown=shown))

    def _seen(self, journal: Journal) -> Seen:
        """Gather the inputs of the state machine."""
        run, report, service = self._run, self._report, journal.service
        decision, incident = None, None
        counting = acted_on(self._failures, run.settings["actions"])
        if counting or (self._failures and not service.out):
            decision = self._decide(journal, self._reply)
            incident = journal.boot["incidents"].get(decision.failure.key)
        # This run's readings say nothing of a fault that another hook has found since they were taken.
        own = {failure.key for failure in report.failures}
        newer = {
            i["check"]
            for key, i in journal.boot["incidents"].items()
            if key not in own and i["published"] > run.started
        }
        asks_for_a_burn_in = bool(self._resume and self._resume.burn_in)
        return Seen(
            platform=run.node.platform,
            now=time.time(),
            boot_id=run.state.boot_id,
            uptime=self._uptime,
            slurm=self._slurm.state,
            observing=run.config.why_observing(run.target),
            booting=Context(self._snapshot, run.settings).booting,
            before_slurmd=self._snapshot.get("before_slurmd", False),
            decision=decision,
            incident=incident["id"] if incident else "",
            failed=states.failed_checks(report, counting),
            faults=sorted({kind for failure in counting for kind in failure.kinds}),
            software_only=not any(failure.is_own_hardware for failure in counting),
            unverified=sorted(
                {*states.unverified_checks(service.must_pass, report, counting, not run.overrides), *newer}
            ),
            needs_load=states.needs_load(service.must_pass),
            may_resume=run.settings["resume_when_clean"] and run.hook == HEALTH_CHECK,
            by_hand=self._resume is not None,
            burn_in_first=run.settings["burn_in_before_return"] or asks_for_a_burn_in or states.owes_a_burn_in(service),
            crash=journal.boot["crash"],
            has_rebooted=self._snapshot.get("out_in_slurm") is not None,
        )

    def _decide(self, journal: Journal, reply: room.Reply | None) -> Decision:
        """Decide as if in enforce mode. Until the brake has replied, assume that it grants a slot."""
        run = self._run
        reboots = states.recent_reboots(journal.service, time.time(), run.state.boot_id, self._uptime)
        known = NOTHING_IN_THE_WAY._replace(
            rebooted_for=frozenset(kind for reboot in reboots for kind in reboot["faults"]),
            uncured=frozenset(kind for reboot in reboots if not reboot["cured"] for kind in reboot["faults"]),
            reboots=len(reboots),
            flapping=frozenset(key for key, count in journal.boot["repeats"].items() if count > _MAX_RETURNS),
            no_reboot=self._no_reboot,
        )
        return decide(
            self._failures, reply.added_to(known) if reply else known, run.node.platform, run.settings["actions"]
        )

    def _confirm(self, journal: Journal) -> None:
        """Record a pending action as taken once Slurm shows it, whichever run asked for it."""
        service, slurm = journal.service, self._slurm.state
        if not slurm:
            return
        call = service.asked
        if call and states.is_done(call, service, slurm):
            # A step towards a verification, a replacement or a drain, which has its own page.
            is_a_step = call.action == "hold" and (service.state != "held" or call.change != service.request)
            Announcer(self._run, journal, service.planned).action(
                call.action, "taken", "", facts_of(service, call), not is_a_step
            )
            self._has_resumed = call.action in ("resume", "cancel-reboot")
            journal.boot["said"] = ""
            service = service._replace(asked=None)
        journal.service = states.as_slurm_shows(service, slurm, self._run.node.platform)

    def _record(self, journal: Journal, after: Service, decision: Decision | None = None) -> None:
        before, announcer = journal.service, Announcer(self._run, journal, self._slurm.in_maintenance or after.planned)
        if after.why_code == "crashed" and after.finding and self._run.settings["notify"]:
            journal.page = journal.page or {"code": after.finding["code"], "is_sent": True}  # its notice is out
        if decision and decision.culprits:
            after = self._condemn(journal, after, decision)
        journal.service = after
        if after.state == before.state:
            return
        if after.why_code == "reboot-missed":
            announcer.action("reboot", "failed", after.why, facts_of(before))
        # Every other change has an action, which has its own notice.
        is_return = before.out and after.state == "in-service"
        announcer.change(before, after, notifies=is_return and not self._has_resumed)

    def _condemn(self, journal: Journal, service: Service, decision: Decision) -> Service:
        run = self._run
        for failure in decision.culprits:
            uuid = str(failure.gpu and failure.gpu.uuid)
            incident = journal.boot["incidents"].get(failure.key)
            record: Condemnation = {
                "version": VERSION,
                "time": time.time(),
                **run.origin(),
                "uuid": uuid,
                "expires": time.time() + run.settings["ledger"]["condemned_days"] * DAY,
                "code": failure.code,
                "incident": incident["id"] if incident else "",
            }
            journal.post_record(CONDEMNED, key_of(uuid), record, overwrite=True)
        return service._replace(must_pass={**service.must_pass, "condemned": []})

    def _ask_the_brake(self, journal: Journal, decision: Decision) -> None:
        run = self._run
        self._reply = room.ask(run, self._snapshot, self._slurm, self._failures, partial(self._decide, journal))
        if tripped := self._reply.tripped:
            message = f"The brake is on for {tripped}: too many nodes failed, {run.node.name} last"
            detail = {"scope": tripped, "code": decision.failure.code}
            with run.journal.edit() as journal:
                journal.post_notice(Notice("brake", message, detail, "critical", subject=f"brake/{tripped}"))

    # The jobs

    def _inform_jobs(self, journal: Journal, seen: Seen, ending: roster.Entry | None) -> bool:
        """Post a note and a message for each affected job. Returns whether this hook's job failed under a fault."""
        run, service = self._run, journal.service
        entries = {job_id: entry for job_id, entry in roster.jobs(run.state.boot).items() if job_id != run.job_id}
        if ending and run.job:
            entries[run.job.id] = ending
        running = jobs.affected_jobs(entries, run.job if ending else None, self._report)
        to_notify = jobs.not_yet_notified(journal, running)
        unproven = Finding.from_json(service.finding) if self._refuses and service.finding else None
        failure = seen.decision.failure if seen.decision else unproven
        if run.hook == PROLOG and run.job and failure:
            effect: Effect = "refused" if self._refuses else "started"
            to_notify.append(jobs.AffectedJob(run.job.id, run.job.attempt, failure, effect, is_the_hooks=True))
        for job in to_notify:
            jobs.post_job_note(journal, run.origin(), job, ACTION_FOR.get(service.state, "report"))
            # The epilog has already requeued its own job, or not, by the job's cause.
            entry = entries[job.id] if job.lost and not job.is_the_hooks else None
            opted = entry and entry.opts_into("requeue_on_gpu_failure", run.settings)
            if run.enforcing and not journal.is_to_requeue(job.id):
                jobs.post_message_to_owner(journal, run.node.name, job, entry if opted else None)
        return any(job.is_the_hooks and job.lost for job in running)

    def _epilog_fails(self, service: Service, lost_own_job: bool) -> bool:
        """Whether the epilog should exit non-zero.

        Slurm then drains the node. That does not change a drained node, but it would end a hold.
        """
        slurm = self._slurm.state
        if not self._run.enforcing or not service.out or (slurm and slurm.in_maintenance):
            return False
        if slurm is None:
            return service.state == "replacing" and service.request == "drain" and not service.shown
        return lost_own_job and "DRAIN" in slurm.flags  # --requeue=expedite reruns a job only if an epilog failed


def _note_a_failing_hook(journal: Journal, seen: Seen) -> None:
    """Mark the node as taken out by us, since Slurm is about to drain it under a reason of its own."""
    if journal.service.out and not states.why_hands_off(journal.service, seen):
        journal.service = journal.service._replace(taken_out=True)
