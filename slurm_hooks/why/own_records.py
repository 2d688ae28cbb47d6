"""Clues from what a job recorded of itself: its phases and samples."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from slurm_hooks.ledger.job_accounts import NodeAccount
from slurm_hooks.ledger.job_summaries import ranks_in
from slurm_hooks.system.text import listed
from slurm_hooks.why.clues import Clue, Weight
from slurm_hooks.why.signatures import first_match

_SHORTEST_HANG_SECONDS = 60
_PAUSES_IN_A_HANG = 3  # times the longest pause that the job has come back from


def phase_clues(account: NodeAccount, output_was_read: bool) -> list[Clue]:
    """Each rank's node, and its exceptions.

    Exceptions are used only if no output was read, since the output shows better which error was fatal.
    """
    node, own = account["summary"]["node"], account["own"]
    if not own:
        return []
    source = f"the job's records on {node}"
    ranks = ranks_in(own)
    found = [Clue("ran", "context", "none", Weight.ENDING, "", source, "", rank=rank, node=node) for rank in ranks]
    last_restart = max((phase["restart"] for phase in own["stopped"]), default=0)
    for phase in [] if output_was_read else own["stopped"]:
        if phase["restart"] == last_restart and (matched := first_match(phase["exception"] or "")):
            (name, role, cause, weight, what, *_), match = matched
            what = what.format(detail=match.groupdict().get("detail"))
            text = f"phase {phase['name']}: {phase['exception']}"
            found.append(Clue(name, role, cause, weight, what, source, text, None, phase["time"], phase["rank"], node))
    return found


def idle_clues(accounts: Sequence[NodeAccount], start: float, end: float) -> list[Clue]:
    """Clues that a job hung until its time limit, since its records stopped long before.

    If most ranks were killed inside one phase, they waited there for the others, which are named.
    """
    records = {account["summary"]["node"]: own for account in accounts if (own := account["own"])}
    samples = [sample for own in records.values() for sample in own["samples"]]
    killed = [phase for own in records.values() for phase in own["stopped"] if phase["how"] == "killed"]
    if not samples or any(own["left_out"] for own in records.values()):
        return []
    quiet = end - max([*(sample["time"] for sample in samples), *(phase["time"] for phase in killed)])
    pause = max(sample.get("longest_pause", 0) for sample in samples)
    if quiet < max(_SHORTEST_HANG_SECONDS, _PAUSES_IN_A_HANG * pause if pause else (end - start) / 2):
        return []
    what = f"the job's last record was {quiet:,.0f} s before its time limit"
    nodes = {sample["rank"]: node for node, own in records.items() for sample in own["samples"]}
    inside = {phase["rank"]: phase["name"] for phase in sorted(killed, key=lambda phase: phase["time"])}
    # Where as many are in one phase as in another, the rank that last entered or left one got furthest.
    moves = [(phase["time"], phase["rank"]) for phase in killed]
    moves += [(phase.get("last_end", 0), phase["rank"]) for own in records.values() for phase in own["phases"]]
    ranks_in_each = Counter(inside.values())
    places = ((ranks_in_each[inside[rank]], time, inside[rank]) for time, rank in moves if rank in inside)
    *_, usual = max(places, default=[""])
    waiting = sorted(rank for rank, name in inside.items() if name == usual and rank is not None)
    absent = [rank for rank in nodes if rank not in waiting] if len(waiting) >= len(nodes) / 2 else []
    if absent:
        what += f". These ranks waited for it in `{usual}`: {listed(waiting, 8)}"
    clue = Clue("idle", "cause", "hang", Weight.IDLE, what, "the job's records", what)
    return [replace(clue, rank=rank, node=nodes[rank]) for rank in absent] or [clue]
