"""A fixed factor with many levels should cost about what a random one does."""

from dataclasses import replace

from bench.case import Case, Inputs, Target
from bench.peers import ours
from bench.problems import real, simulated

RANDOM = "as-random"


def case(name, load, fixed, random, job=ours.FIT):
    as_random = replace(job, name=RANDOM, inputs=Inputs(load, {"formula": random}))
    return Case(name, Inputs(load, {"formula": fixed}), [job, as_random], [Target(0.5, RANDOM)])


def flights():
    data = real("nycflights13", "flights", "arr_delay ~ dep_delay + distance + tailnum + month + day").data()
    return data.assign(date=31 * data.month + data.day)


CASES = [
    case(
        "fit-100k-levels",
        simulated(1_000_000, [100_000, 100]).data,
        "y ~ x0 + factor(g0) + (1 | g1)",
        "y ~ x0 + (1 | g0) + (1 | g1)",
    ),
    case(
        "flights",
        flights,
        "arr_delay ~ dep_delay + distance + tailnum + factor(date)",
        "arr_delay ~ dep_delay + distance + (1 | tailnum) + (1 | date)",
    ),
]
