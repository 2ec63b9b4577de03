"""Ten times the rows should take at most ten times as long, whether the groups grow or multiply."""

from dataclasses import replace

from bench.case import Target
from bench.mixed import fit_case, posterior_case
from bench.peers import ours
from bench.problems import simulated

LARGER = "10x-rows"
TARGETS = [Target(10, LARGER, at_most=True)]
DESIGNS = {
    "crossed": [simulated(rows, [2000, 300]) for rows in (100_000, 1_000_000)],
    "nested": [simulated(rows, [rows // 25, rows // 500], slopes=1, nested=True) for rows in (50_000, 500_000)],
}


def cases(design, small, large):
    for kind, make, job in (("fit", fit_case, ours.FIT), ("posterior", posterior_case, ours.SAMPLE)):
        case = make(f"{design}-{kind}", small, [replace(job, name=LARGER, inputs=large.inputs())], targets=TARGETS)
        yield replace(case, score=lambda result, _, score=case.score: (result.seconds, score(result, None)[1]))


CASES = [case for design, problems in DESIGNS.items() for case in cases(design, *problems)]
