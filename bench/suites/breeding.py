"""Animal models: effective draws a second of the worst fixed effect or standard deviation, and REML.

The milk case needs milk.csv and milk_pedigree.csv (the R package pedigreemm's data) in the folder HBCORE_BENCH_DATA.
"""

import os
from pathlib import Path

import numpy as np
import pandas as pd

import hbcore as hb
from bench.case import OURS, Case, Inputs, Job, Target
from bench.mixed import by_effective_draws
from bench.peers.ours import parameter_draws

_MCMCGLMM = """function(data, pedigree, warmup, draws, ...) {
  pedigree <- read.csv(pedigree)[c("id", "dam", "sire")]
  pedigree[pedigree == 0] <- NA
  data <- transform(data, y = milk / 1000, animal = factor(id), id = factor(id), herd = factor(herd))
  G <- list(V = 1, nu = 1, alpha.mu = 0, alpha.V = var(data$y))
  prior <- list(R = list(V = var(data$y), nu = 0.002), G = list(G1 = G, G2 = G, G3 = G))
  run <- function() {
    set.seed(1)
    MCMCglmm::MCMCglmm(y ~ lact + log(dim), ~ animal + id + herd, data = data, pedigree = pedigree, prior = prior,
                       nitt = warmup + draws, burnin = warmup, thin = 1, verbose = FALSE, DIC = FALSE)
  }
  list(run, function(fit) list(draws = list(cbind(unclass(fit$Sol), sqrt(unclass(fit$VCV))))))
}"""


def sample_milk(data, pedigree, **_):
    formula = "I(milk / 1000) ~ lact + log(dim) + (1 | animal) + (1 | id) + (1 | herd)"
    data, table = data.assign(animal=data["id"]), pd.read_csv(pedigree)
    return lambda: hb.MixedModel(formula, data, relations={"animal": hb.Pedigree(table)}).sample(rng=1), (
        parameter_draws
    )


def genomic_model(n):
    """A function that builds GBLUP from the genotypes of n cows with a record each, at 5,000 markers."""
    herd = hb.datasets.simulate_herd(2 * n, n_herds=max(n // 100, 4), n_markers=5000, rng=1)
    genotypes = herd.genotypes.loc[np.unique(herd.records["animal"])]
    formula = "milk ~ diet + (1 | herd) + (1 | animal)"
    return lambda: hb.MixedModel(formula, herd.records, relations={"animal": hb.GenomicRelationship(genotypes)})


def sample_genomic(_, n):
    build = genomic_model(n)
    return lambda: build().sample(rng=1), parameter_draws


def fit_genomic(_, n):
    build = genomic_model(n)
    return lambda: build().fit().breeding_values(), lambda values: {"reliability": values["reliability"].mean()}


SMALL, LARGE = Inputs(arguments={"n": 200}), Inputs(arguments={"n": 2000})
CASES = [
    Case("gblup-fit", LARGE, [Job(OURS, fit_genomic)], warm_up=SMALL),
    Case("gblup-posterior", LARGE, [Job(OURS, sample_genomic)], score=by_effective_draws, warm_up=SMALL),
]
if folder := os.environ.get("HBCORE_BENCH_DATA"):
    MILK = Inputs(
        lambda: pd.read_csv(Path(folder, "milk.csv")), {"pedigree": str(Path(folder, "milk_pedigree.csv").resolve())}
    )
    JOBS = [
        Job(OURS, sample_milk, warm_up=False),
        Job("MCMCglmm", _MCMCGLMM, ["MCMCglmm"], {"warmup": 500, "draws": 4000}, warm_up=False),
    ]
    CASES.append(Case("milk", MILK, JOBS, [Target(50)], by_effective_draws))
