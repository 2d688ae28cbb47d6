"""Which nodes to pair next, and whom the results blame. Pure: it runs nothing.

One good trial clears both of its nodes. A node is blamed only if it has had no good trial, and bad
ones with two different nodes that are cleared.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

Pair = tuple[str, str]
GOOD, SLOW, WRONG, HUNG, ERROR = "good", "slow", "wrong", "hung", "error"
CLEARED, BLAMED, UNDECIDED = "cleared", "blamed", "undecided"
_WITNESSES = 2
_MAX_ROUNDS = 6  # reached only when suspects far outnumber the nodes that are cleared
_BLIND_ROUNDS = 3  # enough to try every pair of four nodes
_FEW_NODES = 4


class Trial(NamedTuple):
    round: int
    pair: Pair
    result: dict[str, Any]

    def partner_of(self, node: str) -> str:
        return self.pair[self.pair[0] == node]


class Search:
    """`kinds` gives each node's hardware. Only pairs of the same hardware are compared for speed."""

    def __init__(self, kinds: Mapping[str, str], slow_percent: float) -> None:
        self.rounds = 0
        self.trials: list[Trial] = []
        self._kinds = kinds
        self._slow_share = slow_percent / 100
        self._nodes = sorted(kinds, key=kinds.__getitem__)
        self._trials_of: dict[str, list[Trial]] = {node: [] for node in kinds}
        self._usual: dict[frozenset[str], float] = {}
        self._cleared: set[str] = set()

    def next_pairs(self, gone: Collection[str] = ()) -> list[Pair]:
        """The pairs to try at the same time; none when the search is over."""
        nodes = [node for node in self._nodes if node not in gone]
        partners = [node for node in nodes if node in self._cleared]
        # Among few nodes, every pair so far may have had a slow node in it, and so have looked usual.
        too_few = len(nodes) <= _FEW_NODES and all(self.outcome(trial) == GOOD for trial in self.trials)
        if not partners or too_few:
            return self._untried_pairs(nodes) if self.rounds < _BLIND_ROUNDS else []
        if self.rounds >= _MAX_ROUNDS:
            return []
        pairs = []
        for suspect in (node for node in nodes if self._standing(node) == UNDECIDED):
            if partner := self._take_partner(suspect, partners):
                pairs.append((partner, suspect))
        return pairs

    def record(self, results: Mapping[Pair, dict[str, Any]]) -> None:
        self.rounds += 1
        for pair, result in results.items():
            trial = Trial(self.rounds, pair, result)
            self.trials.append(trial)
            for node in pair:
                self._trials_of[node].append(trial)
        self._usual = self._usual_speeds()
        self._cleared = {node for trial in self.trials if self.outcome(trial) == GOOD for node in trial.pair}

    def outcome(self, trial: Trial) -> str:
        result = trial.result
        if "bus_gb_s" not in result:
            return HUNG if "hung" in result else ERROR
        if result["wrong"]:
            return WRONG
        return SLOW if result["bus_gb_s"] < self._usual[self._kind_of(trial)] * self._slow_share else GOOD

    def conclusion(self, node: str) -> dict[str, Any]:
        """A node's standing, and the trials behind it."""
        trials = [
            {
                "round": trial.round,
                "partner": trial.partner_of(node),
                "partner_standing": self._standing(trial.partner_of(node)),
                "outcome": self.outcome(trial),
                "usual_gb_s": self._usual.get(self._kind_of(trial)),
                **trial.result,
            }
            for trial in self._trials_of[node]
        ]
        return {"standing": self._standing(node), "trials": trials}

    def _standing(self, node: str) -> str:
        if node in self._cleared:
            return CLEARED
        return BLAMED if len(self._partners_of(node) & self._cleared) >= _WITNESSES else UNDECIDED

    def _partners_of(self, node: str) -> set[str]:
        return {trial.partner_of(node) for trial in self._trials_of[node]}

    def _kind_of(self, trial: Trial) -> frozenset[str]:
        return frozenset(self._kinds[node] for node in trial.pair)

    def _usual_speeds(self) -> dict[frozenset[str], float]:
        """The upper quartile of each node's best, which holds while most nodes are in slow pairs."""
        best: dict[frozenset[str], dict[str, float]] = {}
        for trial in self.trials:
            if trial.result.get("wrong") == 0:
                speeds = best.setdefault(self._kind_of(trial), {})
                for node in trial.pair:
                    speeds[node] = max(speeds.get(node, 0), trial.result["bus_gb_s"])
        return {kind: sorted(seen.values())[math.ceil(0.75 * (len(seen) - 1))] for kind, seen in best.items()}

    def _untried_pairs(self, nodes: list[str]) -> list[Pair]:
        waiting = sorted(nodes, key=lambda node: len(self._trials_of[node]))
        pairs = []
        while waiting:
            node = waiting.pop(0)
            if partner := self._take_partner(node, waiting):
                pairs.append((node, partner))
        return pairs

    def _take_partner(self, node: str, free: list[str]) -> str | None:
        """Take from `free` one that the node has not met, with the same hardware if there is one."""
        met = self._partners_of(node)
        new = [other for other in free if other not in met]
        if not new:
            return None
        partner = next((other for other in new if self._kinds[other] == self._kinds[node]), new[0])
        free.remove(partner)
        return partner
