"""Animal models: effective draws a second of the worst parameter, REML, and national evaluations.

The milk case needs milk.csv and milk_pedigree.csv (the R package pedigreemm's data) in the folder HBCORE_BENCH_DATA.
"""

import os
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.linalg import cg

import hbcore as hb
from bench.case import OURS, Case, Inputs, Job, Target
from bench.herds import national, write_genotypes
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

_BGLR = """function(data, n_markers, warmup, draws, ...) {
  codes <- BGLR::read_bed(paste0(data$stem[1], ".bed"), paste0(data$stem[1], ".bim"), paste0(data$stem[1], ".fam"))$x
  X <- scale(matrix(c(2, 1, NA, 0)[codes + 1], ncol = n_markers), scale = FALSE)
  saved <- tempfile()
  run <- function() {
    set.seed(1)
    BGLR::BGLR(data$y, ETA = list(list(X = X, model = "BayesC", probIn = 0.5, counts = 2)), nIter = warmup + draws,
               burnIn = warmup, thin = 1, saveAt = saved, verbose = FALSE)
  }
  read <- function(name) tail(as.matrix(read.table(paste0(saved, name, ".dat"), skip = 1)), draws)
  list(run, function(fit) {
    slab <- read("ETA_1_parBayesC")
    list(draws = list(unname(cbind(read("mu"), sqrt(read("varE")), sqrt(slab[, 1] * slab[, 2]), slab[, 1]))))
  })
}"""


def sample_milk(data, pedigree, **_):
    formula = "I(milk / 1000) ~ lact + log(dim) + (1 | animal) + (1 | id) + (1 | herd)"
    data, table = data.assign(animal=data["id"]), pd.read_csv(pedigree)

    def run():
        models = (hb.MixedModel(formula, data, relations={"animal": hb.Pedigree(table)}) for _ in range(12))
        return [parameter_draws(model.sample(rng=seed))["draws"] for seed, model in enumerate(models, 1)]

    return run, lambda runs: {"worst ESS": [hb.diagnose(draws).ess_bulk.min() for draws in runs]}


def over_seeds(result, ours):
    if "draws" in result.figures:
        return by_effective_draws(result, ours)
    sizes = result.figures["worst ESS"]
    rate = sum(sizes) / result.seconds
    return 1 / rate, f"{rate:,.1f} ESS/s (worst ESS {min(sizes):,.0f} to {max(sizes):,.0f} in {len(sizes)} seeds)"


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


@cache
def _folder():
    return TemporaryDirectory()


def marker_trial(n=1000, n_markers=5000, n_causal=100):
    """A record of each animal, with a heritability of one half, and the stem of their PLINK files."""
    stem, generator = Path(_folder().name, "markers"), np.random.default_rng(2)
    write_genotypes(stem, national(2 * n)[0], n, n_markers)
    effects = generator.permutation(np.pad(generator.normal(size=n_causal), (0, n_markers - n_causal)))
    values = hb.GenomicRelationship.read_plink(stem).predict(stem, effects)
    y = values / values.std() + generator.normal(size=n)
    return pd.DataFrame({"y": y.to_numpy(), "animal": y.index.astype(int), "stem": str(stem)})


def sample_markers(data, **_):
    def run():
        relation = hb.BayesC(hb.GenomicRelationship.read_plink(data["stem"][0]))
        return hb.MixedModel("y ~ (1 | animal)", data, relations={"animal": relation}).sample(rng=1)

    names = ["beta", "sigma", "sd_animal", "share_animal"]
    return run, lambda post: {"draws": np.concatenate([np.atleast_3d(post[name]) for name in names], axis=2)}


def covariances(n_traits):
    """Of the animal, the permanent environment and the residual."""
    return [variance * (0.3 + 0.7 * np.eye(n_traits)) for variance in (1, 0.36, 1.96)]


def evaluation(pedigree, records, n_traits=1, estimate=False):
    response = "y0" if n_traits == 1 else f"cbind({', '.join(f'y{a}' for a in range(n_traits))})"
    formula = f"{response} ~ factor(hys) + (1 | animal) + (1 | cow)"
    G, P, R = covariances(n_traits)
    given = {"var_animal": G, "var_cow": P, "sigma": 1.4}
    given |= {"sigma": [1.4] * n_traits, "corr_residual": R / 1.96} if n_traits > 1 else {}
    model = hb.MixedModel(formula, records, relations={"animal": pedigree}, solver="iterative")
    return model.fit(given=None if estimate else given)


def population(n, n_traits=1):
    """Its inbreeding is found beforehand, as the baseline's is."""
    pedigree, records = national(n, n_traits)
    pedigree.inbreeding  # noqa: B018
    return pedigree, records


def national_fit(_, n, n_traits=1):
    data = population(n, n_traits)
    return lambda: evaluation(*data, n_traits), lambda fit: {"sd of values": fit.random["animal"].iloc[:, 0].std()}


def national_reml(_, n, n_traits=1):
    data = population(n, n_traits)
    variances = np.concatenate([each.diagonal() for each in covariances(n_traits)])

    def figures(table):
        own = table.index.get_level_values("effect") == table.index.get_level_values("with")
        return {"worst z of a variance": np.abs((table["var_cov"][own] - variances) / table["se"][own]).max()}

    return lambda: evaluation(*data, n_traits, estimate=True).components, figures


def tenfold(_, n):
    """It runs once beforehand. Memory is far slower at its first use, which the baseline's repeats leave out too."""
    run, figures = national_fit(None, 10 * n)
    run()
    return run, figures


def calving_ease(_, n):
    """Yield with a threshold trait of three categories, whose herd-year-seasons are random."""
    pedigree, records = population(n, 2)
    data = records.assign(ease=np.digitize(records["y1"] / 1.4, [1, 2]), season=records["hys"])
    formulas = ["y0 ~ factor(hys) + (1 | animal) + (1 | cow)", "ease ~ (1 | animal) + (1 | cow) + (1 | season)"]
    G, P, R = covariances(2)
    units = np.outer([1, 1 / 1.4], [1, 1 / 1.4])
    given = {
        "var_animal": G * units,
        "var_cow": P * units,
        "sd_season": 0.3,
        "sigma[y0]": 1.4,
        "corr_residual": R / 1.96,
    }

    def run():
        model = hb.MixedModel(
            formulas, data, family=["gaussian", "ordinal"], relations={"animal": pedigree}, solver="iterative"
        )
        return model.fit(given=given)

    return run, lambda fit: {"threshold": fit.thresholds.iloc[-1]}


def maternal(_, n, with_reliabilities=False):
    pedigree, records = population(n)
    data = records.assign(dam=pedigree.to_frame()["dam"].astype(float).to_numpy()[records["animal"] - 1])
    formula = "y0 ~ factor(hys) + (1 | animal) + (1 | dam) + (1 | cow)"
    given = {"var_animal": [[1, -0.2], [-0.2, 0.3]], "sd_cow": 0.6, "sigma": 1.4}

    def run():
        fit = hb.MixedModel(formula, data, relations={("animal", "dam"): pedigree}, solver="iterative").fit(given=given)
        return fit.breeding_values()["value"] if with_reliabilities else fit.random["animal"].iloc[:, 0]

    return run, lambda values: {"sd of values": values.std()}


def equations(pedigree, records, n_traits):
    """Henderson's, with the animals first, and the inverses of their diagonal blocks."""
    rows, (G, P, R) = np.arange(len(records)), map(np.linalg.inv, covariances(n_traits))
    codes = [records["animal"] - 1, *(pd.factorize(records[name])[0] for name in ("cow", "hys"))]
    sizes = [len(pedigree), codes[1].max() + 1, codes[2].max() + 1]
    ones = np.ones(len(rows))
    W = sparse.hstack(
        [sparse.csr_array((ones, (rows, own)), (len(rows), m)) for own, m in zip(codes, sizes, strict=True)]
    )
    related, data = pedigree.inverse().copy(), W.T @ W
    related.resize(data.shape)
    parts = [(data, R), (related, G), (sparse.diags_array(np.repeat([0.0, 1, 0], sizes)), P)]
    C = sum(sparse.kron(part, block, "csr") for part, block in parts)
    blocks = np.linalg.inv(sum(part.diagonal()[:, None, None] * block for part, block in parts))
    places = np.arange(len(blocks) + 1)
    return C, (W.T @ records.iloc[:, :n_traits].to_numpy() @ R).ravel(), sparse.bsr_array((blocks, places[:-1], places))


def scipy_evaluation(_, n, n_traits=1):
    """BLUPF90's algorithm, on equations that are already formed."""
    C, side, M = equations(*national(n, n_traits), n_traits)
    return lambda: cg(C, side, rtol=1e-10, M=M)[0], lambda x: {"sd of values": x[: n * n_traits : n_traits].std(ddof=1)}


def reliabilities(_, n, n_traits=1):
    """Each run has a fit of its own, and so takes the time of one BLUP more. A few animals are solved for exactly."""
    data = population(n, n_traits)

    def figures(table):
        (C, _, M), chosen = equations(*data, n_traits), table.sample(6 // n_traits, random_state=1)
        exact = [cg(C, np.eye(1, C.shape[0], i)[0], rtol=1e-5, M=M)[0][i] for i in n_traits * (chosen.index - 1)]
        return {"largest error": np.max(np.abs(1 - exact / (1 + chosen["inbreeding"]) - chosen["reliability"]))}

    return lambda: evaluation(*data, n_traits).breeding_values(), figures


def genotyped(n, n_genotyped, n_markers):
    """The files last as long as the folder does."""
    data, folder = national(n), TemporaryDirectory()
    write_genotypes(Path(folder.name, "herd"), data[0], n_genotyped, n_markers)
    return data, folder


def single_step(_, **sizes):
    data, folder = genotyped(**sizes)

    def run():
        genomic = hb.GenomicRelationship.read_plink(Path(folder.name, "herd"))
        return evaluation(*data).single_step(genomic, blend=0.05, tune=True)

    return run, lambda found: {"sd of values": found.values.iloc[:, 0].std()}


def genotype_product(_, with_numpy=False, **sizes):
    """Z Z' times a vector. NumPy unpacks blocks that stay in the cache, and uses each for both products."""
    folder = genotyped(**sizes)[1]
    genomic = hb.GenomicRelationship.read_plink(Path(folder.name, "herd"))
    products, data, x = genomic._products()[0], genomic._packed().data, np.sin(np.arange(len(genomic)))
    of_byte = np.float32([2, 0, 1, 0])[np.arange(256)[:, None] >> [0, 2, 4, 6] & 3]
    means = 2 * genomic.frequencies.to_numpy(np.float32)

    def by_blocks():
        total, vector = np.zeros(len(x)), x.astype(np.float32)
        for start in range(0, len(data), 16):
            block = of_byte.take(data[start : start + 16], axis=0).reshape(-1, len(x))
            block -= means[start : start + 16, None]
            total += block @ vector @ block
        return total

    run = by_blocks if with_numpy else lambda: products.times(products.transposed(x))
    return run, lambda found, _=folder: {"norm": np.linalg.norm(found)}


def _national(name, jobs, targets, memory=None, **arguments):
    sizes = {"n": 667_000}, {"n": 14_000}
    return Case(
        name,
        Inputs(arguments=sizes[0] | arguments),
        jobs,
        targets,
        memory_target=memory,
        warm_up=Inputs(arguments=sizes[1] | arguments),
    )


BLUP, SCIPY = Job("BLUP", national_fit), Job("scipy-cg", scipy_evaluation)
REML, RELIABILITIES = ([Job(OURS, each), BLUP] for each in (national_reml, reliabilities))
GENOMES, FEW_GENOMES = (
    Inputs(arguments={"n": n, "n_genotyped": genotyped, "n_markers": markers})
    for n, genotyped, markers in [(667_000, 100_000, 50_000), (4000, 400, 500)]
)
MATERNAL = [Job(OURS, maternal, arguments={"with_reliabilities": True}), Job("BLUP", maternal)]
PRODUCTS = [Job(OURS, genotype_product), Job("numpy", genotype_product, arguments={"with_numpy": True})]
SMALL, LARGE = Inputs(arguments={"n": 200}), Inputs(arguments={"n": 2000})
MARKERS = [
    Job(OURS, sample_markers, warm_up=False),
    Job("BGLR", _BGLR, ["BGLR"], {"n_markers": 5000, "warmup": 1000, "draws": 10_000}, warm_up=False),
]
CASES = [
    Case("bayes-c", Inputs(marker_trial), MARKERS, [Target(5)], by_effective_draws),
    Case("gblup-fit", LARGE, [Job(OURS, fit_genomic)], warm_up=SMALL),
    Case("gblup-posterior", LARGE, [Job(OURS, sample_genomic)], score=by_effective_draws, warm_up=SMALL),
    _national("national-blup", [Job(OURS, national_fit), SCIPY], [Target(5)]),
    _national("national-3-traits", [Job(OURS, national_fit), SCIPY], [Target(5)], 4e9, n_traits=3),
    _national("national-reliabilities", RELIABILITIES, [Target(1 / 6)]),
    _national("national-3-traits-reliabilities", RELIABILITIES, [Target(1 / 6)], 4e9, n_traits=3),
    _national("national-maternal-reliabilities", MATERNAL, []),
    _national("national-threshold", [Job(OURS, calving_ease)], []),
    _national("national-reml", REML, [Target(1 / 40)]),
    _national("national-3-traits-reml", REML, [Target(1 / 40)], 4e9, n_traits=3),
    _national("national-growth", [Job(OURS, tenfold), BLUP], [Target(1 / 12)]),
    Case("single-step", GENOMES, [Job(OURS, single_step)], memory_target=6e9, warm_up=FEW_GENOMES),
    Case("genotype-product", GENOMES, PRODUCTS, [Target(10)], warm_up=FEW_GENOMES),
]
if folder := os.environ.get("HBCORE_BENCH_DATA"):
    MILK = Inputs(
        lambda: pd.read_csv(Path(folder, "milk.csv")), {"pedigree": str(Path(folder, "milk_pedigree.csv").resolve())}
    )
    JOBS = [
        Job(OURS, sample_milk, warm_up=False),
        Job("MCMCglmm", _MCMCGLMM, ["MCMCglmm"], {"warmup": 500, "draws": 4000}, warm_up=False),
    ]
    CASES.append(Case("milk", MILK, JOBS, [Target(200)], over_seeds))
