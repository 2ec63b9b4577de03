"""Inbreeding and the inverse of A, from three columns of ids."""

import hbcore as hb
from bench.case import OURS, Case, Inputs, Job, Target

_INVERSE_A = """function(data, ...) {
  data[data == 0] <- NA
  figures <- function(result) list(mean_F = mean(result$inbreeding), trace = sum(Matrix::diag(result$Ainv)))
  list(function() MCMCglmm::inverseA(data), figures)
}"""


def invert(data):
    def run():
        pedigree = hb.Pedigree(data)
        return pedigree.inbreeding, pedigree.inverse()

    return run, lambda result: {"mean_F": result[0].mean(), "trace": result[1].trace()}


def population(n, **options):
    def table():
        pedigree = hb.datasets.simulate_herd(n, generations=10, rng=1, **options).pedigree
        return pedigree.to_frame().fillna("0").astype(int)[["id", "dam", "sire"]]

    return Inputs(table)


JOBS = [Job(OURS, invert), Job("inverseA", _INVERSE_A, ["MCMCglmm"])]
SMALL = population(200)
CASES = [
    Case("30k", population(30_000), JOBS, [Target(50)], warm_up=SMALL),
    Case("30k-many-sires", population(30_000, n_sires=1500), JOBS, [Target(50)], warm_up=SMALL),
    Case("500k", population(500_000), JOBS[:1], warm_up=SMALL),
    Case("5m", population(5_000_000), JOBS[:1], warm_up=SMALL),
]
