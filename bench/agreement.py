"""Fit many random designs with hbcore and with lme4, and list those on which hbcore does worse.

python -m bench.agreement [--designs 500] [--seed 0]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import hbcore as hb

SLACK = 1e-4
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
R_PROGRAM = """
jobs <- read.csv(file.path(commandArgs(TRUE), "jobs.csv"))
for (i in seq_len(nrow(jobs))) {
  data <- read.csv(file.path(commandArgs(TRUE), paste0(i - 1, ".csv")))
  control <- lme4::lmerControl(calc.derivs = FALSE)
  fit <- try(suppressMessages(suppressWarnings(lme4::lmer(
    as.formula(jobs$formula[i]), data, REML = jobs$method[i] == "reml", weights = w, control = control))), TRUE)
  cat(if (inherits(fit, "try-error")) "nan" else sprintf("%.10f", logLik(fit)), "\n")
}
"""


def random_design(generator: np.random.Generator) -> tuple[str, str, pd.DataFrame]:
    """Unbalanced groups, variances from zero to large, strongly correlated effects and badly scaled covariates."""
    n = int(np.exp(generator.uniform(np.log(25), np.log(800))))
    x, z = generator.normal(size=(2, n))
    z = z if generator.random() < 0.7 else x + 0.2 * z
    table = pd.DataFrame({"f": generator.choice(["p", "q", "r"], n)})
    table["w"] = generator.gamma(2, 1, n) if generator.random() < 0.3 else 1.0
    y = x + generator.standard_t(generator.choice([3, 50]), n) / np.sqrt(table.w)
    for name, most in (("a", n // 4), ("b", min(n // 5, 30)), ("c", 6)):
        m = generator.integers(3, most + 1)
        codes = table[name] = generator.choice(m, n, p=generator.dirichlet(np.full(m, generator.choice([0.7, 20]))))
        loadings = generator.normal(size=(generator.integers(1, 4), 3)) * generator.choice([0, 0.1, 0.5, 1, 5], 3)
        effects = generator.normal(size=(m, len(loadings))) @ loadings
        y += generator.choice([0, 1, 1]) * (effects[codes] * np.c_[np.ones(n), x, z]).sum(axis=1)
    origin, unit = generator.choice([0, 0, 0, 5, 100]), generator.choice([1, 1, 1e-2, 1e2])
    table = table.assign(x=unit * (x + origin), z=z, y=y * generator.choice([1, 1e-3, 1e4]))
    formula = f"y ~ {generator.choice(['1', 'x', 'x * f + z'])} + {generator.choice(RANDOM_TERMS)}"
    return formula, generator.choice(["reml", "ml"]), table


def lme4_logliks(designs: list[tuple[str, str, pd.DataFrame]]) -> np.ndarray:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        pd.DataFrame([design[:2] for design in designs], columns=["formula", "method"]).to_csv(folder / "jobs.csv")
        for index, (_, _, table) in enumerate(designs):
            table.to_csv(folder / f"{index}.csv")
        (folder / "fit.R").write_text(R_PROGRAM)
        command = [os.environ.get("HBCORE_BENCH_RSCRIPT", "Rscript"), folder / "fit.R", folder]
        return np.array(subprocess.run(command, check=True, capture_output=True, text=True).stdout.split(), float)


def compare(designs: list[tuple[str, str, pd.DataFrame]], theirs: np.ndarray) -> int:
    """Print each fault and a tally, and return the number of faults."""
    gaps, faults = [], 0
    for index, ((formula, method, table), loglik) in enumerate(zip(designs, theirs, strict=True)):
        if np.isnan(loglik):
            continue
        try:
            with warnings.catch_warnings(action="ignore"):
                fit = hb.MixedModel(formula, table, weights="w").fit(method)
        except ValueError as error:
            print(f"{index}: {formula} refused: {error}")
            continue
        gaps.append(fit.loglik - loglik)
        if gaps[-1] < -SLACK or not fit.converged:
            faults += 1
            print(f"{index}: {formula}, {method}, {len(table)} rows: gap {gaps[-1]:.2g}, converged {fit.converged}")
    print(f"{len(gaps)} designs: hbcore is better on {sum(gap > SLACK for gap in gaps)}, and at fault on {faults}")
    return faults


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--designs", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = np.random.default_rng(options.seed)
    drawn = [random_design(rng) for _ in range(options.designs)]
    sys.exit(bool(compare(drawn, lme4_logliks(drawn))))
