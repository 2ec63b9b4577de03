"""A fit from chunks beside the fit of the same rows as one table."""

from dataclasses import replace

import hbcore as hb
from bench.case import OURS, Case, Job
from bench.mixed import by_time_and_likelihood
from bench.peers import ours
from bench.problems import WARM_UP, simulated

CHUNK_ROWS = 100_000


def fit_in_chunks(data, formula, **_):
    def run():
        chunks = (data[start : start + CHUNK_ROWS] for start in range(0, len(data), CHUNK_ROWS))
        return hb.MixedModel(formula, chunks).fit()

    return run, lambda fit: {"reml": fit.loglik, "converged": fit.converged}


JOBS = [Job(OURS, fit_in_chunks), replace(ours.FIT, name="one-table")]
PROBLEMS = {
    "crossed": simulated(2_000_000, [2000, 300]),
    "nested": simulated(2_000_000, [20_000, 1000], slopes=1, nested=True),
}
CASES = [
    Case(name, problem.inputs(), JOBS, score=by_time_and_likelihood, warm_up=WARM_UP.inputs())
    for name, problem in PROBLEMS.items()
]
