"""Writes the example files of format 2 and their figures: `python -m tests.storage.format_2.write`.

They are of the kinds that differ from format 1. Once a release has written files of this format, these must not be
written again. Add a new folder instead.
"""

import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import hbcore as hb
from tests import catalogue
from tests.storage.format_1 import write as first

FOLDER = Path(__file__).parent


def figures(result):
    """With the parameters of families, tails and residuals."""
    found = first.figures(result)
    if hasattr(result, "family_parameters"):
        errors = np.nansum([each.to_numpy().sum() for each in result.random_se.values()])
        found["others"] = [result.phi, *result.family_parameters.values(), float(errors), float(result.n_parameters)]
    return found


def examples():
    data, tailed = catalogue.table(), {"effects": {"g": "student_t"}}

    calls = np.random.default_rng(0).integers(3, size=(len(data), 5))
    g, h = (hb.GenomicRelationship(calls[: data[name].nunique()], data[name].unique()) for name in "gh")
    markers = {"g": hb.BayesC(g), "h": hb.BayesR(h)}

    def mixed(formula, **options):
        return hb.MixedModel(formula, data, **options)

    series, days = hb.Hierarchy(), hb.field("ar1(time)", data)
    series.observe("y", hb.Normal(series.add("u", hb.GaussianField(days, 1, 0.5))[days.rows], 1), data.y)

    return {
        "field node": series.sample(60, **first.CHAINS),
        "gaussian fit": mixed("z ~ poly(x, 2) + C(f, Sum) + (x | g) + (1 | h:f)").fit(),
        "held fit": mixed("y ~ x + (x | g) + (1 | h)").fit("ml", given={"sd_h": 0.5, "beta": {"x": 1.0}}),
        "structured term fit": mixed("y ~ x + homcs(0 + f | g)").fit(),
        "iterative fit": mixed("y ~ x + (1 | g) + (1 | h)", solver="iterative").fit(),
        "iterative glmm fit": mixed("count ~ x + (1 | g) + (1 | h)", family="poisson", solver="iterative").fit("ep"),
        "quadrature fit": mixed("count ~ x + (1 | g)", family="negative_binomial").fit(),
        "predictors fit": mixed("count ~ x + (1 | g)", family="poisson", zero_inflation="~ 1").fit(),
        "ordinal fit": mixed("pmin(count, 3) ~ x + (1 | g)", family="ordinal").fit(),
        "residuals fit": mixed("y ~ x + (1 | g)", variance_by="f", ar1=("time", "g")).fit(),
        "traits fit": mixed("cbind(y, z) ~ x + (1 | g)").fit(),
        "heavy errors fit": mixed("y ~ x + (1 | g)", family="nig", **tailed).fit(),
        "heavy effects fit": mixed("count ~ x + (1 | g)", family="poisson", **tailed).fit(),
        "censored fit": mixed("Surv(y, yes) ~ x + (1 | g)").fit(),
        "smooth fit": mixed("y ~ s(x, k=5) + (1 | g)").fit(),
        "field fit": mixed("y ~ x + bym2(g)", relations={"g": pd.DataFrame({"a": range(11), "b": range(1, 12)})}).fit(),
        "visits fit": mixed("y ~ x + (1 | g)", residual="csh(time | g)").fit(),
        "marker posterior": mixed("y ~ x + (1 | g) + (1 | h)", relations=markers).sample(20, **first.CHAINS),
        "updated posterior": hb.MixedModel("y ~ x + (x | g)", data[:60])
        .sample(60, **first.CHAINS)
        .update(data[60:], rng=1),
        "held posterior": mixed("y ~ x + (1 | g)").sample(60, given={"sigma": 1.0}, **first.CHAINS),
    }


def main():
    warnings.simplefilter("ignore", hb.ConvergenceWarning)
    found = {name.replace(" ", "-"): result for name, result in examples().items()}
    for old in FOLDER.glob("*.hb"):
        old.unlink()
    for name, result in found.items():
        result.save(FOLDER / f"{name}.hb")
    found["predictors-fit"].save(FOLDER / "without-rows.hb", rows=False)
    lines = ",\n".join(f" {json.dumps(name)}: {json.dumps(figures(result))}" for name, result in found.items())
    (FOLDER / "figures.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main()
