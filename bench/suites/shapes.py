"""Simulated designs that are hard in other ways than the real data."""

from bench.case import Target
from bench.mixed import fit_case, posterior_case
from bench.peers import gpboost
from bench.problems import MILLION_CROSSED, SHAPES

CASES = [
    *(fit_case(name, problem) for name, problem in SHAPES.items()),
    *(posterior_case(f"{name}-posterior", problem) for name, problem in SHAPES.items()),
    fit_case("million-crossed", MILLION_CROSSED, [gpboost.ITERATIVE], targets=[Target(5)]),
]
