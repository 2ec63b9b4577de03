"""Fit many random designs with hbcore, have lme4 judge each fit, and list the faults.

python -m bench.agreement [--designs 500] [--seed 0] [--family gaussian]
"""

import argparse
import sys
import warnings
from collections import Counter

import numpy as np
import pandas as pd
from scipy.optimize import linprog
from scipy.special import expit

import hbcore as hb
from bench.referee import SLACK, Job, verdicts
from hbcore.formula import build_design

FAMILIES = ("gaussian", "binomial", "poisson")
RANDOM_TERMS = [
    "(1 | a)",
    "(x | a)",
    "(x || a)",
    "(x + z | a)",
    "(f | a)",
    "(1 | a) + (1 | b)",
    "(1 | c/a)",
    "(1 | c/b/a)",
    "(x | a) + (1 | b)",
    "(x | a) + (z | b)",
    "(1 | a) + (1 | b) + (1 | c)",
    "(x * z | a) + (0 + x | c)",
    "(1 | a) + (1 | b) + (1 | a:b)",
]


def random_design(generator: np.random.Generator, family: str) -> Job:
    """Unbalanced groups, variances from zero to large, strongly correlated effects and badly scaled covariates."""
    gaussian = family == "gaussian"
    n = int(np.exp(generator.uniform(np.log(25 if gaussian else 50), np.log(800 if gaussian else 400))))
    x, z = generator.normal(size=(2, n))
    z = z if generator.random() < 0.7 else x + 0.2 * z
    table, eta = pd.DataFrame({"f": generator.choice(["p", "q", "r"], n)}), x.copy()
    for name, most in (("a", n // 4), ("b", min(n // 5, 30)), ("c", 6)):
        m = generator.integers(3, most + 1)
        codes = table[name] = generator.choice(m, n, p=generator.dirichlet(np.full(m, generator.choice([0.7, 20]))))
        sizes = generator.choice([0, 0.1, 0.5, 1, 5 if gaussian else 2], 3)
        loadings = generator.normal(size=(generator.integers(1, 4), 3)) * sizes
        effects = generator.normal(size=(m, len(loadings))) @ loadings
        eta += generator.choice([0, 1, 1]) * (effects[codes] * np.c_[np.ones(n), x, z]).sum(axis=1)
    origin, unit = generator.choice([0, 0, 0, 5, 100]), generator.choice([1, 1, 1e-2, 1e2])
    table = table.assign(x=unit * (x + origin), z=z)
    terms = f"{generator.choice(['1', 'x', 'x * f + z'])} + {generator.choice(RANDOM_TERMS)}"
    if gaussian:
        weights = table[".weight"] = generator.gamma(2, 1, n) if generator.random() < 0.3 else 1.0
        y = eta + generator.standard_t(generator.choice([3, 50]), n) / np.sqrt(weights)
        table["y"] = y * generator.choice([1, 1e-3, 1e4])
        return Job(f"y ~ {terms}", table, method=generator.choice(["reml", "ml"]))
    if family == "poisson":
        table["y"] = generator.poisson(np.exp(np.minimum(eta / 2 + generator.choice([-2, 0, 3]), 9)))
        return Job(f"y ~ {terms}", table, family)
    table["n"] = generator.integers(1, generator.choice([1, 1, 5, 100]), n, endpoint=True)
    table["y"] = generator.binomial(table.n, expit(0.7 * eta + generator.choice([-2, 0])))
    return Job(f"cbind(y, n - y) ~ {terms}", table, family)


def is_separated(job: Job) -> bool:
    """Whether some direction of the fixed effects lowers no row's likelihood, so that there is no maximum."""
    if job.family == "gaussian":
        return False
    X = np.linalg.qr(build_design("y ~" + job.formula.split("~")[1], job.table).X)[0]
    falls = job.table.y < job.table.n if job.family == "binomial" else np.ones(len(X), bool)
    sides = np.vstack([-X[job.table.y > 0], X[falls]])
    return linprog(sides.sum(axis=0), A_ub=sides, b_ub=np.zeros(len(sides)), bounds=(-1, 1)).fun < -1e-6


def compare(designs: list[Job]) -> int:
    """Print each fault and a tally, and return the number of faults."""
    tally, fits = Counter(), {}
    for index, job in enumerate(designs):
        try:
            with warnings.catch_warnings(action="ignore"):
                model = hb.MixedModel(job.formula, job.table, family=job.family, weights=job.table.get(".weight"))
                fit = model.fit(job.method, quadrature=1)  # the peer's method
        except ValueError as error:
            tally["refused"] += 1
            print(f"{index}: {job.formula} refused: {error}")
            continue
        if not is_separated(job):
            fits[index] = fit
        elif fit.converged:
            tally["faults"] += 1
            print(f"{index}: {job.formula}: converged, though separated")
        else:
            tally["separated, and said so"] += 1
    judged = verdicts([designs[index] for index in fits], list(fits.values()))
    for (index, fit), verdict in zip(fits.items(), judged, strict=True):
        tally["singular"] += fit.singular
        tally["not converged"] += not fit.converged
        tally["higher than lme4"] += fit.loglik > verdict.own + SLACK
        tally["lme4 has no fit"] += np.isnan(verdict.own)
        tally["lme4 cannot go on from ours"] += np.isnan(verdict.onwards)
        if fault := verdict.fault(fit):
            tally["faults"] += 1
            print(f"{index}: {designs[index].formula}, {fit.method}, {fit.n_obs} rows: {fault}")
    print(f"{len(designs)} designs; " + "; ".join(f"{what}: {count}" for what, count in tally.items()))
    return tally["faults"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--designs", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--family", choices=FAMILIES, default="gaussian")
    options = parser.parse_args()
    streams = (np.random.default_rng([options.seed, index]) for index in range(options.designs))
    sys.exit(bool(compare([random_design(stream, options.family) for stream in streams])))
