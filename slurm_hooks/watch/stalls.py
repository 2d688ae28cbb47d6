"""Confirm a stalled or idle job with its other nodes, record the episode, and send the notices."""

from __future__ import annotations

import json
import statistics
import time
from collections.abc import Mapping
from typing import TypedDict

from slurm_hooks.events.publisher import WARNING
from slurm_hooks.job_records.roster import Entry
from slurm_hooks.journal import JobAction, JobVerb, JournalFile
from slurm_hooks.ledger.records import (
    EPISODES,
    STACKS,
    VERSION,
    VOTES,
    Episode,
    EpisodeType,
    Stacks,
    StallView,
    Vote,
    describe_suspect,
    stacks_key,
    stamp,
    vote_key,
)
from slurm_hooks.ledger.store import Ledger
from slurm_hooks.model.keys import key_of
from slurm_hooks.model.notice import Notice
from slurm_hooks.run import Run
from slurm_hooks.service import reasons
from slurm_hooks.system.durations import HOUR
from slurm_hooks.system.hostlist import hosts
from slurm_hooks.system.text import counted, one_line
from slurm_hooks.watch import activity, stacks, verdict
from slurm_hooks.watch.activity import StillPeriod, Track, Watched
from slurm_hooks.watch.verdict import Views

_POLLING_NODES = 8  # of one job; if all read every vote, the reads would grow with the square of its size
_STACK_SECONDS = 5
_LEAST_VOTE_SECONDS = 600
_IDLE_RECORD_SECONDS = HOUR  # a job may leave one GPU unused for days, so its record is renewed only this often
_SAMPLES_TO_CANCEL = 3
_ACTION_SECONDS = 600  # if Slurm cannot be reached for longer, the job may have moved again


# Agreeing through the ledger. These functions run in the ledger's child process.


class Poll(TypedDict):
    votes: list[Vote]  # every node's, or none
    missing: str  # a node that does not agree


def poll_votes(ledger: Ledger, job_key: str, own: Vote, nodes: list[str], missing_before: str) -> Poll:
    """Collect the nodes' votes with one listing. While the node that disagreed last time still does, none is made."""

    def agrees(vote: Vote | None) -> bool:
        return vote is not None and vote["type"] == own["type"] and vote["expires"] >= time.time()

    if missing_before and not agrees(ledger.get(VOTES, vote_key(job_key, missing_before))):
        return {"votes": [], "missing": missing_before}
    cast = {**{vote["node"]: vote for vote in ledger.select(VOTES, prefix=f"{job_key}_")}, own["node"]: own}
    missing = next((node for node in nodes if not agrees(cast.get(node))), "")
    return {"votes": [] if missing else [cast[node] for node in nodes], "missing": missing}


# Voting, and recording episodes


class StallTracker:
    """Follows up one stalled or idle job in one periodic check. It changes `watched`, which the caller saves."""

    def __init__(self, run: Run, job_id: str, entry: Entry, watched: Watched) -> None:
        self._run, self._job_id, self._entry, self._watched = run, job_id, entry, watched
        self._track = watched["track"]
        self._now = time.time()
        self._key = key_of(job_id, entry.attempt, run.node.cluster)
        self._nodes = list(hosts(entry.nodelist)) or [run.node.name]

    def follow(self, is_still: bool, idle_gpus: list[str], has_silent_mount: bool) -> None:
        self._follow_idle_gpus(idle_gpus)
        if is_still:
            self._vote_stalled(len(idle_gpus), has_silent_mount)
        elif self._is_to_be_cancelled(idle_gpus):
            self._vote_idle()
        else:
            self._withdraw()

    # Stalls

    def _vote_stalled(self, idle_count: int, has_silent_mount: bool) -> None:
        period, episode = self._still_period(self._track["moved_at"]), self._watched["episode"]
        if len(self._nodes) == 1 and not verdict.is_hung({"": verdict.view_of(self._track, {}, has_silent_mount)}):
            self._withdraw()  # not hung, like an idle notebook, so skip the ledger write
            return
        if period["stacks"] is None:
            self._save_stacks(period)
        view = verdict.view_of(self._track, period["stacks"] or {}, has_silent_mount)
        view["gpu_count"] -= idle_count  # those have a record of their own
        votes = self._vote("stalled", period, view, polls=not period["settled"])
        if votes is None:
            return
        views = {vote["node"]: vote["view"] for vote in votes if vote["view"]}
        start = max((vote["since"] for vote in votes), default=0)
        hung = bool(views) and self._were_still_together(votes, start) and verdict.is_hung(views)
        if episode and hung and start == episode["start"]:
            self._watched["episode"] = self._post({**episode, "end": self._now_in(period)})
        elif episode:
            self._end_stall()
        elif hung and (won := self._wins(key := f"{self._key}_stalled_{start:.0f}")) is not None:
            period["settled"] = not won  # the winner goes on polling, to see the stall end
            if won:
                self._open_stall(key, start, period, votes, views)

    def _were_still_together(self, votes: list[Vote], start: float) -> bool:
        """Whether all nodes were still at the same time.

        A vote is up to an interval old, so nodes that take turns to work can all have voted without that.
        """
        least_seconds: float = self._run.settings["thresholds"]["stall_minutes"] * 60 / 2
        return min(vote["time"] for vote in votes) - start >= least_seconds

    def _open_stall(self, key: str, start: float, period: StillPeriod, votes: list[Vote], views: verdict.Views) -> None:
        episode = self._episode(key, "stalled", self._nodes, sum(view["gpu_count"] for view in views.values()), start)
        episode["end"] = self._now_in(period)
        episode["enforced"] = self._run.enforcing
        episode["suspect"] = suspect = verdict.suspect(views)
        for vote in votes:
            if suspect and vote["node"] == suspect["node"]:
                episode["stacks"] = stacks_key(self._key, vote["node"], vote["since"])
        self._watched["episode"] = self._post(episode)
        if period["told"] != key:  # else a vote was only late
            period["told"] = key
            _report_stall(self._run, self._entry, episode, views)

    def _save_stacks(self, period: StillPeriod) -> None:
        """Write the ranks' stacks straight to the ledger. They are large, and of no use if they come late."""
        run, uid = self._run, self._entry.uid
        pids = {rank: process["pid"] for rank, process in activity.ranks(self._track["last"]["processes"]).items()}
        if uid is None or not pids:
            return
        dumps = stacks.dump(pids, uid, run.deadline.within(min(_STACK_SECONDS, run.deadline.left() / 4)))
        key = stacks_key(self._key, run.node.name, period["since"])
        record: Stacks = {**stamp(key), "node": run.node.name, "ranks": dumps.private}
        body = json.dumps(record, ensure_ascii=False).encode()
        if dumps.private and run.try_ledger(lambda ledger: ledger.backend.create(STACKS.name, key, body, uid)) is None:
            return
        period["stacks"] = dumps.public

    def _end_stall(self) -> None:
        if episode := self._watched["episode"]:
            self._post({**episode, "over": True, "recovered": True})
            self._watched["episode"] = None

    # Idle GPUs

    def _follow_idle_gpus(self, addresses: list[str]) -> None:
        run, watched, episode = self._run, self._watched, self._watched["idle"]
        start = self._now - self._track["running_seconds"]
        if episode and episode["gpu_count"] != len(addresses):
            self._post({**episode, "over": True})
            start, episode = episode["end"], None
        elif not episode and watched["idle_told"]:
            start = self._now - self._track["interval"]  # it was suspended, or could not be read, meanwhile
        watched["idle"] = None
        if not addresses:
            return
        if episode:
            episode["end"] = self._now
            is_due = self._now - episode["time"] >= _IDLE_RECORD_SECONDS
            watched["idle"] = episode = self._post(episode) if is_due else episode
        else:
            key = f"{self._key}_idle_{key_of(run.node.name)}_{start:.0f}"
            watched["idle"] = episode = self._post(self._episode(key, "idle", [run.node.name], len(addresses), start))
        if not watched["idle_told"] and (won := self._wins(f"{self._key}_idle")) is not None:
            watched["idle_told"] = True
            _report_idle(run, self._entry, episode, self._track, addresses, notifies=won)

    def _is_to_be_cancelled(self, idle_gpus: list[str]) -> bool:
        sampled = all(self._track["gpus"][pci]["samples"] >= _SAMPLES_TO_CANCEL for pci in idle_gpus)
        all_idle = len(idle_gpus) == len(self._entry.gpus) and "power" not in self._track["unread"]
        return all_idle and sampled and cancels_when_idle(self._run, self._entry)

    def _vote_idle(self) -> None:
        period = self._still_period(self._entry.uptime or 0)
        votes = self._vote("idle", period, None, polls=not period["settled"])
        if votes and (won := self._wins(f"{self._key}_cancel")) is not None:
            period["settled"] = True
            if won:
                _post_cancel(self._run.journal, self._job_id, self._entry)

    # Both

    def _still_period(self, began: float) -> StillPeriod:
        period = self._watched["spell"]
        if not period or period["began"] != began:
            since = self._now - (self._track["last"]["uptime"] - began)
            period = {"began": began, "since": since, "stacks": None, "missing": "", "settled": False, "told": ""}
            self._watched["spell"] = period
        return period

    def _now_in(self, period: StillPeriod) -> float:
        """The current time, counted in uptime from the period's start, so that a clock step does not stretch it."""
        return period["since"] + self._track["last"]["uptime"] - period["began"]

    def _vote(self, kind: EpisodeType, period: StillPeriod, view: StallView | None, polls: bool) -> list[Vote] | None:
        """Cast this node's vote. Returns all votes if every node agrees, [] if one does not, and None if unknown."""
        own = self._own_vote(kind, period, view, self._now + max(2 * self._track["interval"], _LEAST_VOTE_SECONDS))
        polls = polls and (own["node"] in self._nodes[-_POLLING_NODES:] or bool(self._watched["episode"]))

        def cast_and_poll(ledger: Ledger) -> Poll | None:
            ledger.put(VOTES, own["id"], own)
            return poll_votes(ledger, self._key, own, self._nodes, period["missing"]) if polls else None

        poll = self._run.try_ledger(cast_and_poll)
        if poll is None or len(self._nodes) < self._entry.num_nodes:
            return None
        period["missing"] = poll["missing"]
        return poll["votes"]

    def _own_vote(self, kind: EpisodeType, period: StillPeriod, view: StallView | None, expires: float) -> Vote:
        node = self._run.node
        return {
            **stamp(vote_key(self._key, node.name)), "type": kind, "node": node.name, "cluster": node.cluster,
            "time": self._now_in(period), "since": period["since"], "expires": expires, "view": view,
        }  # fmt: skip

    def _withdraw(self) -> None:
        self._end_stall()
        period, self._watched["spell"] = self._watched["spell"], None
        if period and len(self._nodes) > 1:  # if this fails, the vote expires
            lapsed = self._own_vote("stalled", period, None, expires=0)  # a node may lack the right to delete
            self._run.try_ledger(lambda ledger: ledger.put(VOTES, lapsed["id"], lapsed))

    def _wins(self, key: str) -> bool | None:
        """Whether this node is the one to report. None if the ledger did not answer."""
        started = self._now - (self._track["last"]["uptime"] - (self._entry.uptime or 0))
        return self._run.try_ledger(lambda ledger: ledger.wins_claim(key, self._run.node.name, started))

    def _episode(self, key: str, kind: EpisodeType, nodes: list[str], gpu_count: int, start: float) -> Episode:
        node, entry = self._run.node, self._entry
        return {
            "version": VERSION, "time": self._now, "id": key,
            "type": kind, "job_id": self._job_id, "attempt": entry.attempt, "user": entry.user,
            "account": entry.account, "cluster": node.cluster, "queue": node.queue, "instance_type": node.instance_type,
            "nodes": nodes, "gpu_count": gpu_count, "start": start, "end": self._now, "over": False,
        }  # fmt: skip

    def _post(self, episode: Episode) -> Episode:
        episode["time"] = episode["end"]
        with self._run.journal.edit() as journal:
            journal.post_record(EPISODES, episode["id"], episode, overwrite=True)
        return episode


# Reporting: the event, the notices to the operator and the owner, and any opted-in action


def cancels_when_idle(run: Run, entry: Entry) -> bool:
    return run.enforcing and entry.opts_into("cancel_on_idle", run.settings)


def _report_stall(run: Run, entry: Entry, episode: Episode, views: Views) -> None:
    suspect, watts = episode.get("suspect"), [power for view in views.values() for power in view["watts"]]
    message = f"has made no progress for {_minutes(episode)} on {counted(len(views), 'node')}"
    message += f"; the likely cause is {describe_suspect(suspect)}" if suspect else "; no rank stands out"
    has_stacks = any(rank["stack"] for view in views.values() for rank in view["ranks"])
    detail: dict[str, object] = {
        "nodes": entry.nodelist,
        "mean-power-watts": round(statistics.mean(watts), 1) if watts else None,
        "suspect": suspect,
        "unread": sorted(
            {name for view in views.values() for name in view["unread"]} | (set() if has_stacks else {"stacks"})
        ),
    }
    requeues = run.enforcing and entry.opts_into("requeue_on_stall", run.settings)
    detail = _publish(run, episode, message, detail)
    _notify(run, entry, episode, message, detail, _action("requeue", "it has stalled") if requeues else None)


def _report_idle(run: Run, entry: Entry, episode: Episode, track: Track, addresses: list[str], notifies: bool) -> None:
    """Publish this node's idle GPUs. Only one of the job's nodes `notifies`."""
    sampled = track["last"]["gpus"]
    gpus = [
        {"name": sampled[pci]["name"], "pci": pci, "mean-power-watts": seen["watts"], "samples": seen["samples"]}
        for pci, seen in track["gpus"].items()
        if pci in addresses
    ]
    names = ", ".join(sampled[pci]["name"] for pci in addresses)
    message = f"has not used {names} on {run.node.name} in its first {_minutes(episode)}"
    unread = [name for name in track["unread"] if name == "power"]
    detail = _publish(run, episode, message, {"gpus": gpus, "gpus-held": len(sampled), "unread": unread})
    if notifies:
        _notify(run, entry, episode, message, detail, None)


def _post_cancel(journal_file: JournalFile, job_id: str, entry: Entry) -> None:
    text = f"{reasons.PREFIX} this job is being cancelled, since it has used none of its GPUs"
    with journal_file.edit() as journal:
        journal.post_to_owner(job_id, entry.attempt, text, action=_action("cancel", "it has used none of its GPUs"))


def _action(verb: JobVerb, why: str) -> JobAction:
    return {"verb": verb, "why": why, "expires": time.time() + _ACTION_SECONDS}


def _minutes(episode: Episode) -> str:
    return f"{(episode['end'] - episode['start']) / 60:,.0f} min"


def _publish(run: Run, episode: Episode, message: str, particulars: Mapping[str, object]) -> dict[str, object]:
    detail = {
        "job-id": episode["job_id"],
        "node": run.node.name,
        "user": episode["user"],
        "restart-count": episode["attempt"],
        "episode": episode["id"],
        "seconds": round(episode["end"] - episode["start"]),
        "gpu-count": episode["gpu_count"],
        **particulars,
    }
    with run.journal.edit() as journal:
        journal.publisher.publish_event(
            WARNING, f"job-{episode['type']}", f"Job {episode['job_id']} {message}", detail=detail
        )
    return detail


def _notify(
    run: Run, entry: Entry, episode: Episode, message: str, detail: Mapping[str, object], action: JobAction | None
) -> None:
    if "no_watch_notices" in entry.options and not action:
        return
    job_id = episode["job_id"]
    with run.journal.edit() as journal:
        place = f" on {one_line(entry.nodelist or run.node.name, 100)}" if episode["type"] == "stalled" else ""
        text = f"Job {job_id} of {entry.user}{place} {message}"
        journal.post_notice(Notice("job", text, detail, next_step=f"slurm-hooks why {job_id}", subject=f"job/{job_id}"))
        if run.enforcing:  # the owner's notice goes through Slurm, which observe mode never changes
            text = f"{reasons.PREFIX} this job {message}"
            journal.post_to_owner(job_id, entry.attempt, text, action=action, seconds=entry.seconds_run())
