"""`job`: who the others wait for, a job that is still running, and where the time of several attempts went."""

import csv
import io
import json
import time

import pytest

from slurm_hooks.job_report.goodput import Span, goodput
from slurm_hooks.job_report.stragglers import phase_rows, slowest_of
from slurm_hooks.ledger.job_positions import Position, waited_for
from tests.job_records.test_job_records import sample
from tests.job_records.test_summaries import append
from tests.watch.passing_time import TRAINING, UNUSED, let_pass


def total(name, rank, inside, between=0.0, **times):
    """Of 100 runs."""
    return {
        "name": name,
        "rank": rank,
        "count": 100,
        "seconds": 100 * inside,
        "between_seconds": 100 * between,
        **times,
    }


@pytest.mark.parametrize(
    ("name", "times", "named"),
    [
        ("step", [(0.21, 0), (0.01, 0.2)], (1, True)),  # rank 1 loads its data slowly
        ("data-wait", [(0.01, 0.21), (0.21, 0.01)], (1, False)),  # the same job, seen from its other phase
        ("anything", [(0.21, 0), (0.21, 0), (0.01, 0.2), (0.21, 0)], (2, True)),
        ("forward", [(0.1, 0.2), (0.1, 0.2), (0.3, 0), (0.1, 0.2)], (2, False)),
        ("data-wait", [(0.001, 0.15), (0.15, 0.001), (0.002, 0.15)], (1, False)),
        ("data-wait", [(0.001, 0.15), (0.14, 0.001), (0.15, 0.001)], (2, False)),
        ("prepare", [(0.001, 0.15)] * 8 + [(0.15, 0.001)] * 8, (15, False)),  # one of two nodes
        ("step", [(0.16, 0.001)] * 8 + [(0.01, 0.15)] * 8, (8, True)),
        ("step", [(0.2, 0), (0.21, 0), (0.05, 0)], (1, False)),  # less work, and nobody waits for it
    ],
)
def test_the_rank_that_holds_the_others_up_is_named(name, times, named):
    [slowest] = slowest_of(phase_rows([("n1", [total(name, rank, *pair) for rank, pair in enumerate(times)])]))

    assert (slowest["rank"], slowest["arrives_last"]) == named


@pytest.mark.parametrize(
    ("name", "io", "seconds", "named"),
    [
        ("forward", "data-wait", [0, 0.2], (1, True)),  # rank 0 gathers weights, and waits there for rank 1's data
        ("forward", "data-wait", [0, 0], (0, False)),
        ("forward", "data-wait", [0, 0.2, 0.2, 0.2], (0, False)),  # a wait for the GPU can show in any phase
        ("step", "data-wait", [0, 0.2], (1, True)),
        ("step", "checkpoint", [0, 0.2], (1, True)),
        ("step", "data-wait", [0, 0], (0, False)),  # rank 0 is slow after the all-reduce
        ("checkpoint", "data-wait", [0, 0.2], (0, False)),  # rank 0 writes it
    ],
)
def test_rank_0_is_long_in_a_phase_and_is_slow_unless_it_waits_for_anothers_io(name, io, seconds, named):
    phases = [total(io, rank, each) for rank, each in enumerate(seconds)]
    phases += [total(name, rank, *((0.01, 0.2) if rank else (0.21, 0))) for rank in range(len(seconds))]
    [slowest] = (one for one in slowest_of(phase_rows([("n1", phases)])) if one["name"] == name)

    assert (slowest["rank"], slowest["arrives_last"]) == named


@pytest.mark.parametrize(
    ("ranks", "named"),
    [
        ([(5, "step", 2), (5, "data-wait", 1)], [1]),
        ([(5, "step", 1), (5, "step", 1), (5, "forward", 2)], [2]),
        ([(5, "data-wait", 2), (4, "step", 1)], [1]),  # it hangs after the all-reduce
        ([(5, "data-wait", 2), (4, "step", 1), (5, "step", 3)], [1]),  # and rank 2 has passed the next broadcast
        ([(5, "step", 1), (5, "step", 2)], []),
        ([(5, "step", 1), (None, "step", 2)], []),  # only rank 0 numbers its steps
        ([(5, None, 1), (5, "step", 2), (5, "checkpoint", 2)], []),
    ],
)
def test_who_is_waited_for_in_a_job_that_has_stopped(ranks, named):
    positions = [Position(rank, "n1", None, *where) for rank, where in enumerate(ranks)]

    assert [one.rank for one in waited_for(positions)] == named


def steps(rank, inside, ends):
    return "".join(
        sample(type="job-phase", name="step", seconds=inside, time=end, context={"rank": rank}) for end in ends
    )


def test_a_victims_last_wait_does_not_make_it_slow(node):
    node.prolog()
    append(node, steps(0, 0.1, (1, 2)), steps(1, 0.15, (1, 2)))
    append(node, sample(type="job-phase", name="step", seconds=600, failed=True, context={"rank": 0}))
    node.epilog(EXIT_CODE2="1:0")

    assert "Slowest in step: rank 1" in node.cli("job", 4242).stdout


def test_only_the_gpus_that_stand_out_are_listed(node):
    node.prolog()
    let_pass(node, 900, TRAINING, gpu5=UNUSED)
    node.periodic()
    node.xid(94, gpu=6)
    node.epilog(EXIT_CODE2="1:0")

    listed = node.cli("job", 4242).stdout.partition("These stand out:")[2]
    assert [line.split()[0] for line in listed.splitlines() if line.startswith("GPU")] == ["GPU", "GPU6", "GPU5"]


def test_gpus_whose_xids_were_not_read_are_not_cleared(node):
    node.prolog()
    (node.root / "dev/kmsg").unlink()
    node.epilog(EXIT_CODE2="1:0")

    printed = node.cli("job", 4242).stdout
    assert "are not known" in printed and "None stands out" not in printed


def test_a_running_job_shows_each_ranks_last_step_and_who_was_slow_lately(node):
    now = time.time()
    node.prolog()
    for rank in range(3):
        append(node, steps(rank, 2 if rank == 0 else 1, [now - 9000 + 2 * step for step in range(1000)]))
    node.periodic()
    for rank in range(3):
        append(node, steps(rank, 1.5 if rank == 2 else 1, [now - 20 + 2 * step for step in range(5 - rank)]))
    node.periodic()
    times = {"SubmitTime": int(now) - 9000, "StartTime": int(now) - 9000, "EndTime": "N/A"}
    node.set_job(4242, exit_code=0, UserID=0, Reason="None", **times)

    [report] = json.loads(node.cli("job", 4242, "--json").stdout)["running"]
    assert [(rank["rank"], rank["step"]) for rank in report["ranks"]] == [(2, 1003), (1, 1004), (0, 1005)]
    assert 16 <= report["ranks"][0]["age_seconds"] <= 16 + time.time() - now
    assert [slowest["rank"] for slowest in report["slowest"]] == [2]
    assert "Slowest in step: rank 2" in node.cli("job", 4242).stdout
    rows = csv.DictReader(io.StringIO(node.cli("job", 4242, "--csv").stdout))
    assert [row["value"] for row in rows if row["field"] == "step"] == ["1003", "1004", "1005"]


def test_a_running_job_that_has_stopped_names_the_rank_that_is_behind(node):
    now = time.time()
    node.prolog()
    append(node, steps(0, 1, [now - 300]), steps(1, 1, [now - 302, now - 300]))  # rank 0's first was dropped
    append(
        node, *(sample(name="step", time=now - 298, int={"step": 3 - rank}, context={"rank": rank}) for rank in (0, 1))
    )
    node.periodic()
    times = {"SubmitTime": int(now) - 900, "StartTime": int(now) - 900, "EndTime": "N/A"}
    node.set_job(4242, exit_code=0, UserID=0, Reason="None", **times)

    assert " s. The others wait for rank 1 on " in node.cli("job", 4242).stdout


def records(first_step, last_step, checkpoint=None):
    phases = [total("step", 0, 1, first_start=first_step, last_end=last_step)]
    phases += [total("checkpoint", 0, 1, first_start=checkpoint - 1, last_end=checkpoint)] if checkpoint else []
    return [{"phases": phases, "stopped": [], "samples": []}]


def test_goodput_accounts_for_every_second():
    passing_stall = {"start": 3000, "end": 3100, "recovered": True}
    spans = [
        Span(100, 2000, True, records(160, 1400, checkpoint=1000)),  # it hung for 600 s, and lost 400
        Span(2050, 2080, True),  # it died while starting
        Span(2100, 5000, False, records(2200, 4990, checkpoint=4000), [passing_stall]),
    ]

    found = goodput("7", 0, spans)
    assert found["seconds"] == {"training": 3540, "queued": 170, "starting": 190, "stalled": 700, "lost": 400}
    assert (found["total_seconds"], found["goodput"]) == (5000, 0.708)
    assert goodput("7", 0, spans[:1], now=2500)["seconds"]["queued"] == 600


def test_goodput_says_what_it_cannot_tell_of_a_job_that_records_nothing():
    spans = [Span(0, 1000, True, stalls=[{"start": 400, "end": 1000}]), Span(1100, 2000, False)]

    assert goodput("7", 0, spans)["seconds"] == {
        "training": 1300, "queued": 100, "starting": None, "stalled": 600, "lost": None,
    }  # fmt: skip
