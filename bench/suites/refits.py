"""A fitted model fitted again to a new response, as in a bootstrap."""

from dataclasses import replace

import numpy as np

from bench.case import Case, Target
from bench.mixed import by_time_and_likelihood
from bench.peers import lme4, lme_python, mixedlm, ours
from bench.problems import REAL


def refit_case(name, **options):
    problem = REAL[name]

    def data():
        frame = problem.data()
        y = frame[problem.parts["response"]]
        return frame.assign(new_response=y + np.random.default_rng(1).normal(0, y.std() / 2, len(y)))

    jobs = [ours.REFIT, lme4.REFIT, lme_python.REFIT, mixedlm.REFIT]
    inputs = replace(problem.inputs(), data=data)
    return Case(name, inputs, jobs, [Target(10, "lme-python")], by_time_and_likelihood, **options)


CASES = [refit_case("sleepstudy", quick=["lme-python"]), refit_case("exam")]
