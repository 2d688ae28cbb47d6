"""The search for bad nodes, by simulation."""

import itertools
import random

import pytest

from slurm_hooks.burnin.pairing import BLAMED, CLEARED, UNDECIDED, Search

FAULTS = {
    "slow": {"bus_gb_s": 49.0, "wrong": 0},
    "wrong": {"bus_gb_s": 88.0, "wrong": 3},
    "hung": {"hung": 120},
    "error": {"error": "connection reset"},
}


def simulate(count, bad, seed=0, kinds=None, speed=lambda pair: 88):
    """`bad` gives a fault by node. Healthy pairs vary by a tenth either way."""
    noise = random.Random(seed)
    search = Search(kinds or dict.fromkeys(map(str, range(count)), "H100"), slow_percent=70)

    def result(pair):
        healthy = {"bus_gb_s": speed(pair) * noise.uniform(0.9, 1.1), "wrong": 0}
        return next((FAULTS[bad[node]] for node in pair if node in bad), healthy)

    while pairs := search.next_pairs():
        busy = [node for pair in pairs for node in pair]
        assert len(busy) == len(set(busy))
        search.record({pair: result(pair) for pair in pairs})
    return search


def standings(search, count):
    found = {}
    for node in map(str, range(count)):
        found.setdefault(search.conclusion(node)["standing"], set()).add(node)
    return found


@pytest.mark.parametrize("count", [1023, 1024])
def test_up_to_five_percent_of_a_thousand_nodes_are_found_in_three_rounds(count):
    for bad_count in range(52):
        chance = random.Random(bad_count)
        # Every other time, neighbours and the odd one out: bad nodes that meet in the first round.
        places = chance.sample(range(count), bad_count) if bad_count % 2 else range(count - bad_count, count)
        bad = {str(place): chance.choice(list(FAULTS)) for place in places}
        search = simulate(count, bad, seed=bad_count)

        found = standings(search, count)
        assert found.get(BLAMED, set()) == set(bad)
        assert len(found[CLEARED]) == count - bad_count
        assert search.rounds <= 3


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("count", range(3, 10))
def test_one_bad_node_is_found_wherever_it_stands(count, fault):
    for node in map(str, range(count)):
        found = standings(simulate(count, {node: fault}), count)
        assert (found[BLAMED], len(found[CLEARED])) == ({node}, count - 1)


@pytest.mark.parametrize("fault", FAULTS)
def test_no_good_node_is_blamed_however_many_are_bad(fault):
    for count in range(2, 8):
        for broken in itertools.product([False, True], repeat=count):
            bad = {str(node): fault for node in range(count) if broken[node]}
            assert standings(simulate(count, bad), count).get(BLAMED, set()) <= set(bad)


def test_two_slow_nodes_of_four_cannot_hide_each_other():
    for bad in itertools.combinations("0123", 2):
        assert standings(simulate(4, dict.fromkeys(bad, "slow")), 4)[BLAMED] == set(bad)


def test_if_all_are_slow_none_is():
    assert list(standings(simulate(16, dict.fromkeys(map(str, range(16)), "slow")), 16)) == [CLEARED]


def test_with_no_good_partner_nothing_is_decided():
    assert standings(simulate(2, {"0": "hung"}), 2) == {UNDECIDED: {"0", "1"}}


def test_one_node_needs_no_round_and_many_healthy_ones_need_one():
    assert (simulate(1, {}).rounds, simulate(64, {}).rounds) == (0, 1)


def test_a_pair_that_is_slow_once_is_cleared():
    search = simulate(8, {}, speed=lambda pair: 20 if pair == ("0", "1") else 88)
    assert (list(standings(search, 8)), search.rounds) == ([CLEARED], 2)


def test_slower_hardware_is_compared_only_with_its_own_kind():
    kinds = {str(node): "A100" if node % 4 == 0 else "H100" for node in range(16)}
    search = simulate(16, {}, kinds=kinds, speed=lambda pair: 20 if "A100" in map(kinds.get, pair) else 88)
    assert list(standings(search, 16)) == [CLEARED]
