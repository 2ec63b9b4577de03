"""Mixed models with Student-t errors: effective draws a second, and the cost of ten times the rows."""

from dataclasses import replace

import numpy as np

import hbcore as hb
from bench.case import OURS, Case, Inputs, Job, Target
from bench.mixed import posterior_case
from bench.peers import bambi, ours
from bench.problems import REAL, simulated

SWEEPS = 10


def against_nutpie(name, **options):
    case = posterior_case(name, REAL[name], targets=[Target(30)], **options)
    jobs = [replace(ours.SAMPLE, arguments={"family": "student_t"}), replace(bambi.SAMPLE, arguments={"family": "t"})]
    return replace(case, jobs=jobs)


def sweeps(data, formula, **_):
    model = hb.MixedModel(formula, data, family="student_t")
    return lambda: model.sample(SWEEPS, chains=1, warmup=0, rng=1), lambda post: {"df": float(post.mean("df"))}


def heavy(rows):
    problem = simulated(rows, [rows // 25], slopes=1)

    def data():
        table = problem.data()
        return table.assign(y=table.y + 2 * np.random.default_rng(2).standard_t(3, rows))

    return Inputs(data, {"formula": problem.formula})


CASES = [
    against_nutpie("sleepstudy", quick=["hbcore"]),
    against_nutpie("exam"),
    Case(
        "rows",
        heavy(100_000),
        [Job(OURS, sweeps), Job("10x-rows", sweeps, inputs=heavy(1_000_000))],
        [Target(10, "10x-rows", at_most=True)],
        warm_up=heavy(1000),
    ),
]
