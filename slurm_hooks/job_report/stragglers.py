"""Find the rank that the others wait for, from each rank's time in a phase and between its runs."""

from __future__ import annotations

import re
import statistics
from collections import defaultdict
from collections.abc import Iterable
from typing import Callable, Optional, TypedDict

from slurm_hooks.ledger.job_summaries import CHECKPOINT, PhaseTotal

SLOW_RATIO = 1.1
# Ranks that are quick in a phase and slow outside it look the same as the others seen from the rest of the step. So
# where their number does not tell which is which, only the phases' names can.
_HOLDS_A_COLLECTIVE = re.compile(r"(?i)step|backward|sync|reduce|barrier|gather|optim|train|iter|epoch")
_HOLDS_NONE = re.compile(r"(?i)data|load|fetch|input")
_MAY_HOLD_ONE = re.compile(r"(?i)forward")  # as when the weights are sharded
SecondsByRank = dict[tuple[str, Optional[int]], float]


class PhaseRow(PhaseTotal):
    node: str
    mean_seconds: float


class Slowest(TypedDict):
    """The rank that holds the others up in a phase."""

    name: str
    rank: Optional[int]
    node: str
    mean_seconds: float
    others_seconds: float  # the median of the other ranks' means
    arrives_last: bool  # it is slow outside the phase, and the others wait for it inside


def phase_rows(by_node: Iterable[tuple[str, list[PhaseTotal]]]) -> list[PhaseRow]:
    rows: list[PhaseRow] = [
        {**phase, "node": node, "mean_seconds": phase["seconds"] / _count(phase)}
        for node, phases in by_node
        for phase in phases
    ]
    return sorted(rows, key=lambda phase: (phase["name"], phase["rank"] or 0))


def by_name(phases: list[PhaseRow]) -> list[list[PhaseRow]]:
    groups: dict[str, list[PhaseRow]] = {}
    for phase in phases:
        groups.setdefault(phase["name"], []).append(phase)
    return list(groups.values())


def slowest_of(phases: list[PhaseRow]) -> list[Slowest]:
    in_io: SecondsByRank = defaultdict(float)
    if any(_HOLDS_NONE.search(phase["name"]) for phase in phases):
        for phase in phases:
            if _HOLDS_NONE.search(phase["name"]) or phase["name"] == CHECKPOINT:
                in_io[phase["node"], phase["rank"]] += phase["seconds"]
    return [_slowest(ranks, in_io) for ranks in by_name(phases) if len(ranks) > 1]


def _slowest(ranks: list[PhaseRow], in_io: SecondsByRank) -> Slowest:
    ranks = sorted(ranks, key=lambda phase: phase["mean_seconds"])
    arrives_last = _is_waited_for(ranks, in_io)
    odd, others = (ranks[0], ranks[1:]) if arrives_last else (ranks[-1], ranks[:-1])
    return {
        "name": odd["name"],
        "rank": odd["rank"],
        "node": odd["node"],
        "mean_seconds": odd["mean_seconds"],
        "others_seconds": statistics.median(phase["mean_seconds"] for phase in others),
        "arrives_last": arrives_last,
    }


def _is_waited_for(ranks: list[PhaseRow], in_io: SecondsByRank) -> bool:
    """Whether the quick ones of these ranks, which come in order, are quick only as they arrive when the rest wait."""
    means, name = [phase["mean_seconds"] for phase in ranks], ranks[0]["name"]
    lead, split = max((means[at] - means[at - 1], at) for at in range(1, len(ranks)))
    quick, slow = ranks[:split], ranks[split:]
    if _HOLDS_NONE.search(name) or means[split] <= SLOW_RATIO * means[split - 1]:
        return False

    def lead_goes_to(seconds: Callable[[PhaseRow], float]) -> bool:
        of_quick, of_slow = (statistics.median(seconds(one) / _count(one) for one in side) for side in (quick, slow))
        return of_quick - of_slow > lead / 2

    is_even = len(quick) == len(slow)
    if is_even and in_io:  # quick ranks whose lead goes to nothing that was measured are the ones that wait
        can_wait = _HOLDS_A_COLLECTIVE.search(name) or _MAY_HOLD_ONE.search(name)
        return bool(can_wait) and lead_goes_to(lambda phase: in_io[phase["node"], phase["rank"]])
    can_be = len(quick) < len(slow) or (is_even and _HOLDS_A_COLLECTIVE.search(name))
    return bool(can_be) and lead_goes_to(lambda phase: phase.get("between_seconds", 0))


def _count(phase: PhaseTotal) -> int:
    return min(max(phase["count"], 1), 2**63)
