"""Binary outcomes: the Laplace fit, effective draws a second, and the time of a sweep as the rows grow."""

import warnings
from functools import partial

import numpy as np
import pandas as pd

import hbcore as hb
from bench.case import OURS, Case, Inputs, Job, Target
from bench.mixed import by_effective_draws, by_time_and_likelihood
from bench.peers import bambi, gpboost, lme4, ours
from bench.problems import real

VERBAGG = real("lme4", "VerbAgg", "r2 ~ Anger + Gender + btype + situ + (1 | id) + (1 | item)")
BINOMIAL = {"family": "binomial"}


def verbagg():
    return VERBAGG.data().assign(r2=lambda data: (data.r2 == "Y").astype(int))


def crossed(rows):
    rng = np.random.default_rng(1)
    x, a, b = rng.normal(size=rows), rng.integers(rows // 20, size=rows), rng.integers(rows // 200, size=rows)
    eta = x + rng.normal(size=rows)[a] + rng.normal(size=rows)[b]
    return pd.DataFrame({"y": (eta > rng.logistic(size=rows)).astype(int), "x": x, "a": a, "b": b})


def sweeps(data, count=20):
    """The time of a longer run less that of a shorter one, which has the same set-up."""
    warnings.simplefilter("ignore", hb.ConvergenceWarning)
    model = hb.MixedModel("y ~ x + (1 | a) + (1 | b)", data, **BINOMIAL)

    def run():
        short, long = (model.sample(n, chains=1, warmup=0, rng=1, progress=False).seconds for n in (1, 1 + count))
        return (long - short) / count

    return run, lambda seconds: {"ns a row and sweep": 1e9 * seconds / len(data)}


INPUTS = Inputs(verbagg, {"formula": VERBAGG.formula, **VERBAGG.parts, **BINOMIAL})
CASES = [
    Case("verbagg", INPUTS, [ours.FIT, gpboost.CHOLESKY, lme4.FIT], [Target(2)], by_time_and_likelihood),
    Case("verbagg-posterior", INPUTS, [ours.SAMPLE, bambi.SAMPLE], [Target(30)], by_effective_draws),
    *(
        Case(f"sweep-{rows}", Inputs(partial(crossed, rows)), [Job(OURS, sweeps, warm_up=False)])
        for rows in (100_000, 1_000_000)
    ),
]
