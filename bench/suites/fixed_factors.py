"""A fixed factor with many levels should cost about what a random one does."""

from dataclasses import replace

import hbcore as hb
from bench.case import OURS, Case, Inputs, Job, Target
from bench.peers import ours
from bench.problems import real, simulated

RANDOM = "as-random"
FLIGHTS = "arr_delay ~ dep_delay + distance + tailnum + factor(date)"
FIXEST = """function(data) {
  run <- function() fixest::feols(arr_delay ~ dep_delay + distance | tailnum + date, data, "iid", nthreads = 2)
  list(run, function(fit) list(slope = coef(fit)[["dep_delay"]], se = fixest::se(fit)[["dep_delay"]]))
}"""


def case(name, load, fixed, random, job=ours.FIT):
    as_random = replace(job, name=RANDOM, inputs=Inputs(load, {"formula": random}))
    return Case(name, Inputs(load, {"formula": fixed}), [job, as_random], [Target(0.5, RANDOM)])


def least_squares(data):
    def run():
        fit = hb.MixedModel(FLIGHTS, data).fit()
        return fit.fixed, fit.se

    return run, lambda found: {"slope": found[0]["dep_delay"], "se": found[1]["dep_delay"]}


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
    case("flights", flights, FLIGHTS, "arr_delay ~ dep_delay + distance + (1 | tailnum) + (1 | date)"),
    Case("flights-fixest", Inputs(flights), [Job(OURS, least_squares), Job("fixest", FIXEST, ["fixest"])], [Target(1)]),
]
