"""Clues from what a job recorded of itself: its phases and samples."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from slurm_hooks.ledger.job_accounts import NodeAccount
from slurm_hooks.ledger.job_positions import positions_in, waited_for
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
    """Clues that a job hung until its time limit, since its records stopped long before."""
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
    ranks = [one for node, own in records.items() for one in positions_in(own, node) if one.rank is not None]
    if awaited := waited_for(ranks):
        what += f". These ranks waited for it: {listed(sorted(one.rank or 0 for one in {*ranks} - {*awaited}), 8)}"
    clue = Clue("idle", "cause", "hang", Weight.IDLE, what, "the job's records", what)
    return [replace(clue, rank=one.rank, node=one.node) for one in awaited] or [clue]
