"""REML fits of real data, from formula and data frame to result."""

from bench.case import Target
from bench.mixed import fit_case
from bench.problems import REAL

SMALL = [Target(5, "lme4")]
LARGE = [Target(15)]

CASES = [
    fit_case("dyestuff", REAL["dyestuff"], targets=SMALL),
    fit_case("penicillin", REAL["penicillin"], targets=SMALL),
    fit_case("sleepstudy", REAL["sleepstudy"], targets=SMALL, quick=True),
    fit_case("exam", REAL["exam"], targets=SMALL, quick=["lme4", "lme-python"]),
    fit_case("chem97", REAL["chem97"], targets=LARGE, quick=["lme4"]),
    fit_case("insteval", REAL["insteval"], targets=LARGE, quick=["lme4"]),
    fit_case("star", REAL["star"], targets=LARGE),
    fit_case("movielens", REAL["movielens"], targets=LARGE, quick=["lme4", "gpboost-iterative"]),
]
