"""The benchmark's machinery, on toy jobs."""

import sys
import time

import numpy as np
import pytest

from bench.__main__ import main
from bench.calls import Fresh
from bench.calls import __main__ as calls
from bench.case import OURS, Case, Inputs, Job, Result, Target
from bench.mixed import by_effective_draws, by_time_and_likelihood
from bench.problems import REAL, simulated
from bench.runner import Runner, compare


def add_up(data, column, scale):
    return lambda: np.ones(5_000_000), lambda _: {"total": scale * data[column].sum()}


def fail(data, **_):
    raise RuntimeError("no such model")


def hang(data, **_):
    time.sleep(60)


def test_a_job_gets_its_inputs_and_every_other_outcome_is_named():
    problem = simulated(100, [10])
    jobs = [
        Job(OURS, add_up, arguments={"scale": 2}),
        Job("absent", add_up, ["no_such_peer"]),
        Job("broken", fail),
        Job("r", "function(data) NULL"),
    ]
    outcomes = Runner(repeat_for=0).run(Case("toy", Inputs(problem.data, {"column": "y"}), jobs), jobs)
    assert outcomes[OURS].figures == {"total": 2 * problem.data()["y"].sum()}
    if sys.platform == "linux":
        assert outcomes[OURS].memory == pytest.approx(40e6, rel=0.2)
    assert outcomes["absent"] == "not installed (no_such_peer)"
    assert outcomes["broken"].endswith("RuntimeError: no such model")
    assert outcomes["r"] == "not installed (Rscript)"


def test_a_slow_job_is_stopped():
    jobs = [Job("slow", hang)]
    assert Runner(time_limit=0.2).run(Case("toy", Inputs(), jobs), jobs) == {"slow": "stopped after 0.2 s"}


def test_ratios_accuracy_and_verdicts():
    outcomes = {
        OURS: Result(0.1, 5e6, 1, {"reml": -10.0, "ml": -12.0}),
        "a": Result(2.0, None, 1, {"reml": -10.5, "converged": False}),
        "b": Result(1.0, 1e6, 1, {"ml": -11.75}),
        "c": "not installed (c)",
    }
    targets = [Target(15), Target(15, "a"), Target(15, "a", at_most=True), Target(2, "c")]
    case = Case("toy", Inputs(), [Job(name, fail) for name in outcomes], targets, by_time_and_likelihood, 4e6)
    assert [" ".join(line.split()) for line in str(compare("toy", case, outcomes)).splitlines()[2:]] == [
        "hbcore 100 5.0 REML -10.0000",
        "a 2000 20.0 REML gap -5.0e-01, NOT CONVERGED",
        "b 1000 1.0 10.0 ML gap +2.5e-01",
        "c: not installed (c)",
        "target: at least 15x for the fastest peer: MISSED at 10.0x (without c)",
        "target: at least 15x for a: met at 20.0x",
        "target: at most 15x for a: MISSED at 20.0x",
        "target: at least 2x for c: not measured",
        "target: under 4 MB: MISSED",
    ]


def test_samplers_are_judged_on_their_worst_quantity_and_one_chain_is_credited_with_the_cores(monkeypatch):
    monkeypatch.setattr("bench.mixed.available_cores", lambda: 2)
    draws = np.random.default_rng(0).normal(size=(4, 5000, 2))
    draws[..., 1] = np.repeat(draws[:, :1000, 1], 5, axis=1)  # an ESS of 4,000
    for chains, rate in ((draws, 2000), (draws.reshape(1, -1, 2), 4000)):
        assert 1 / by_effective_draws(Result(2.0, None, 1, {"draws": chains}), None)[0] == pytest.approx(rate, rel=0.15)


def test_the_catalogue():
    assert REAL["chem97"].parts == {
        "response": "score",
        "fixed": "gcsecnt",
        "effects": ("gcsecnt", "1"),
        "groups": ("school", "lea"),
    }
    nested = simulated(300, [60, 6], slopes=2, nested=True, popularity=2)
    assert nested.formula == "y ~ x0 + x1 + (x0 + x1 | g0) + (x0 + x1 | g1)"
    assert nested.data().groupby("g0")["g1"].nunique().tolist() == [1] * 60


def test_a_variable_that_caches_is_made_anew_for_each_timed_call():
    made = []
    variables = {"x": Fresh(lambda: made.append([]) or made[-1])}
    calls.measure("x.append(1)", variables, 0, time.perf_counter)
    assert made == [[1], [1]]


@pytest.mark.parametrize(
    "topic", [name if name == "conjugate" else pytest.param(name, marks=pytest.mark.slow) for name in calls.TOPICS]
)
def test_the_surveyed_calls_run(topic, capsys):
    calls.main(["--topic", topic, "--size", "small"])
    times = [float(line.split()[0]) for line in capsys.readouterr().out.splitlines()[3:]]
    assert len(times) > 3


def test_selection(capsys):
    assert main(["--list", "--suite", "fits", "--case", "star", "insteval", "--peer", "gpboost-cholesky"]) == 0
    assert capsys.readouterr().out.splitlines()[-2:] == ["insteval: hbcore, gpboost-cholesky", "star: hbcore"]
    with pytest.raises(SystemExit):
        main(["--case", "instevl"])
    assert "did you mean 'insteval'" in capsys.readouterr().err
