"""Blame on plain records: what needs Slurm's layout, or a node's summary."""

import pytest
from msgspec.structs import replace

from slurm_hooks.slurm.accounting import Launch, SlurmJob, Step
from slurm_hooks.why import answer, job_files, node_records, own_records
from slurm_hooks.why.blame import Case
from slurm_hooks.why.clues import Clue, Weight
from slurm_hooks.why.placement import Layout, Placement

ERROR = Clue("exception", "cause", "application", Weight.ERROR, "KeyError: 7", "job.out", "KeyError: 7", line=1)
FAILED = Clue("failed", "cause", "undetermined", Weight.ENDING, "it exited with code 1", "Slurm", "")


def answer_to(*clues, **known):
    return answer.of_attempt(answer.Inquiry("1", 0, Case([*clues, FAILED], "FAILED", **known), []))


def srun_line(task, node):
    return replace(ERROR, name="exit", text="srun: error: ...", task=task, node=node, status=1)


@pytest.mark.parametrize(
    ("clues", "layout", "node"),
    [
        ([], Layout(["a", "b"], 4), "b"),
        ([srun_line(1, "b")], Layout(["a", "b"], 4), "a"),
        ([], Layout(["a", "b"], 3), ""),
        ([], Layout(["a", "b"], 2, "srun torchrun --nproc-per-node=2"), ""),
        ([], Layout(["a", "b"], 2, "srun torchrun --nproc-per-node=2 --node-rank=$SLURM_NODEID"), "b"),
        ([replace(ERROR, rank=3, local_rank=1, node="a.example")], Layout(["a", "b"], 2, "torchrun"), "a"),
    ],
)
def test_the_node_of_rank_2(clues, layout, node):
    assert Placement(clues, layout, False).node_of(2) == node


def test_a_node_that_the_text_names_is_kept_though_the_step_did_not_have_it():
    named = replace(ERROR, rank=1, node="a")

    assert answer_to(named, layout=Layout(["b"], 1, job_nodes=["a", "b"])).nodes == ["a"]
    assert answer_to(replace(ERROR, node="10.0.0.2"), layout=Layout(["a", "ip-10-0-0-2"])).nodes == ["ip-10-0-0-2"]


def account(node, rank, entered, left=None, pause=2):
    """Of a rank that was killed. `entered` has the times of its open phases, and `left` of those that ended."""
    own = {
        "samples": [{"name": "step", "rank": rank, "time": 19, "values": {}, "longest_pause": pause}],
        "stopped": [{"name": name, "rank": rank, "how": "killed", "time": time} for name, time in entered.items()],
        "phases": [{"name": name, "rank": rank, "count": 1, "last_end": time} for name, time in (left or {}).items()],
        "left_out": 0,
    }
    return {"summary": {"node": node}, "own": own}


@pytest.mark.parametrize(("pause", "found"), [(2, ("hang", [1], ["b"])), (40, None)])
def test_records_that_stop_long_before_the_time_limit_show_a_hang(pause, found):
    accounts = [account("a", 0, {"step": 19}, pause=pause), account("b", 1, {}, pause=pause)]
    clues = own_records.idle_clues(accounts, 0, 120)

    assert (answer_to(*clues)[3:6] if clues else None) == found
    assert all("101 s before" in clue.what for clue in clues)


def test_a_rank_that_hangs_in_an_inner_phase_is_named_and_not_one_that_has_left_it():
    accounts = [account("a", 0, {"step": 19}, left={"forward": 21}), account("b", 1, {"step": 19, "forward": 20})]

    assert answer_to(*own_records.idle_clues(accounts, 0, 120))[3:6] == ("hang", [1], ["b"])


def test_a_stalls_suspect_is_not_joined_to_a_fault_of_its_node():
    fault = Clue("node-fault", "cause", "hardware", Weight.NODE_FAULT, "bad memory", "the record of a", "", node="a")
    stall = Clue("stalled", "cause", "hang", Weight.STALL, "it stalled", "the periodic check", "", rank=1, node="a")
    found = answer_to(fault, stall)

    assert (found.ranks, "Also, rank 1 on a: it stalled." in found.sentences) == ([], True)


def test_efa_names_its_peer():
    efa = replace(ERROR, name="efa", cause="network", weight=Weight.NETWORK, node="a", peer="i-0b")

    assert answer_to(efa, layout=Layout(["a", "b"], instances={"i-0b": "b"})).nodes == ["b"]


def test_a_warning_is_told_beside_the_jobs_own_error():
    hot = {"code": "gpu.hot", "status": "warn", "remedy": "none", "gpu": None, "message": "hot", "software": False}
    lists = {"findings": [], "earlier_findings": [], "unattributed_findings": [], "warnings": [hot], "xids": []}
    observation = node_records.NodeObservation(0, "b", 0, {"verdict": "warn", **lists}, False, True)
    found = answer_to(ERROR, *node_records.clues(observation))

    assert found.cause == "application"
    assert "Also, on b: a warning arose under the job: hot (gpu.hot)." in found.sentences


def test_a_users_preflight_is_marked_unverified():
    claim = {"node": "b", "verdict": "fail", "codes": ["preflight.wrong_sum"]}
    found = answer_to(*node_records.preflight_clues({"command": "preflight", "nodes": [claim]}))

    assert (found.cause, found.nodes) == ("hardware", ["b"])
    assert "unverified" in found.sentences[1]


def test_failed_phases_stand_in_for_output_that_cannot_be_read():
    stopped = [
        {"name": "train", "rank": rank, "restart": 0, "time": rank, "exception": exception}
        for rank, exception in enumerate(["RuntimeError: Connection closed by peer", "KeyError: 7"])
    ]
    account = {"summary": {"node": "b"}, "own": {"phases": [], "samples": [], "stopped": stopped}}
    found = answer_to(*own_records.phase_clues(account, output_was_read=False))

    assert (found.cause, found.ranks, found.nodes) == ("application", [1], ["b"])


def test_filename_patterns(tmp_path):
    for name in ("a[1]-007_3.n1.out", "a[1]-007_33.n1.out", "t-9.0-12.err", "t-99.0-12.err"):
        (tmp_path / name).touch()
    launch = Launch("a[1]", work_dir=str(tmp_path), stdout="%x-%3A_%a.%N.out")
    steps = [Step("9.0", "FAILED", command="srun -e t-%J-%t.err python train.py -o model")]
    patterns = job_files.wanted_files(SlurmJob("9", "7_3", 0, 0, []), launch, steps)

    assert [found for pattern in patterns for found in job_files.matching_files(pattern)] == [
        (f"{tmp_path}/a[1]-007_3.n1.out", None, None),
        (f"{tmp_path}/t-9.0-12.err", 12, None),
    ]
