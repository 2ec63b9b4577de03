"""Writes the example files and their figures: `python -m tests.storage.format_1.write`.

Once a release has written files of this format, these must not be written again. Add a new folder instead.
"""

import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import hbcore as hb
from hbcore import distributions
from hbcore.formula.contrasts import Contrast
from hbcore.storage.files import save
from tests import catalogue
from tests.storage import results

FOLDER = Path(__file__).parent
CHAINS = {"chains": 2, "warmup": 500, "thin": 10, "rng": 1, "latent_memory": 4000}
FUNCTIONS = {"own-family": results.FUNCTIONS["own family"], "gibbs": catalogue.FUNCTIONS["gibbs"]}
FUNCTIONS["metropolis"] = catalogue.FUNCTIONS["random walk"]
NEW_ROWS = {"x": [0.5, -1], "f": ["low", "high"], "g": [3, 99], "h": ["a", "z"], "animal": ["7", "stranger"]}

_FIGURES = """
    loglik n_obs fixed se sigma cov random mean sd mode estimates log_likelihood log_evidence posterior dist process
    deviance df fitted precision counts beta u u_variance
"""


def figures(result):
    """What does not depend on chance, each as its size, its sum and its first number."""
    if isinstance(result, hb.CrossProducts):
        return figures(result.model().fit())
    if isinstance(result, hb.Posterior):
        found = {name: result.mean(name) for name in result}
    else:
        found = {name: value for name in _FIGURES.split() if (value := _attribute(result, name)) is not None}
    if hasattr(result, "overall_effects"):
        found["predict"] = result.predict(NEW_ROWS)
    if hasattr(result, "refit"):  # the figures have an unseen level at an effect of zero
        found["predict"] = result._engine.family.mean(result.predict(NEW_ROWS, scale="link"))
    if isinstance(result, hb.statespace.FilterState):
        found["update"] = result.update(3.0).forecast(2).mean
    flat = {name: np.nan_to_num(_numbers(value), posinf=0) for name, value in found.items()}
    return {name: [len(x), float(x.sum()), float(x[0])] for name, x in flat.items() if len(x)}


def _attribute(result, name):
    try:
        value = getattr(result, name, None)
    except ValueError:
        return None
    return None if callable(value) else value


def _numbers(value):
    value = getattr(value, "parameters", getattr(value, "rho", value))
    if hasattr(value, "keys") and not hasattr(value, "axes"):
        return np.concatenate([np.empty(0), *map(_numbers, value.values())])
    return np.ravel(np.asarray(float(value) if isinstance(value, hb.Estimate) else value, float))


def parts():
    """Kinds that occur only within results, in too many to have a file each."""
    one, two = np.ones(2), np.eye(2)
    arguments = {
        "Exponential HalfCauchy HalfNormal Poisson Bernoulli": [0.5],
        "Beta Cauchy Gamma HalfStudentT InverseGamma Laplace LogNormal Lomax Normal PolyaGamma Uniform": [2, 3],
        "Binomial NegativeBinomial": [4, 0.25],
        "BetaBinomial GIG StudentT": [2, 3, 4],
        "Categorical Dirichlet": [[0.25, 0.75]],
        "DirichletMultinomial": [3, one],
        "GH": [1, 2, 3, 4, 5],
        "InverseWishart": [4, two],
        "LKJ": [2],
        "MultivariateGH": [1, 2, 3, one, -one, two],
        "MultivariateNormal": [one, two],
        "MultivariateNormalInverseGamma": [one, two, 3, 4],
        "MultivariateT": [3, one, two],
        "NormalInverseGamma": [1, 2, 3, 4],
        "NormalInverseWishart": [one, 2, 4, two],
    }
    laws = [getattr(distributions, name)(*own) for names, own in arguments.items() for name in names.split()]
    days = pd.date_range("2024-03-30", periods=2, tz="Europe/Paris")
    indexes = [days, days - days[0], pd.period_range("2024", periods=2, freq="M"), pd.interval_range(0, 2)]
    indexes += [pd.CategoricalIndex([2, 1]), pd.MultiIndex.from_product([[1], [2, 3]])]
    tables = [pd.Series([1.0, 2]), pd.DataFrame(two)]
    return [
        *laws,
        hb.Flat(),
        hb.HalfFlat(),
        Contrast("sum"),
        *indexes,
        *(index[1] for index in indexes[:-1]),
        *tables,
        results.solution(G=2.0),
    ]


def describe(part):
    if isinstance(part, pd.Index | pd.Series | pd.DataFrame):
        return [type(part).__name__, *map(str, np.ravel(part.to_numpy(object)))]
    return str(part)


def examples():
    data = catalogue.table()[:48]
    herd = hb.datasets.simulate_herd(16, generations=2, lactations=3, n_herds=1, n_markers=30, rng=1)
    single_step = hb.SingleStep(herd.pedigree, hb.GenomicRelationship(herd.genotypes), blend=0.05, tune=True)
    shrunk = {"beta": {"x": hb.Lasso(), "f": hb.Horseshoe(), "I(x^2)": hb.NormalGamma()}}

    def mixed(formula, **options):
        return hb.MixedModel(formula, data, **options)

    found = {name: make() for name, make in results.OTHERS.items() if name not in ("hierarchy", "many series", "ising")}
    return found | {
        "gaussian fit": mixed("z ~ poly(x, 2) + C(f, Sum) + (x | g) + (1 | h:f)").fit(),
        "iterative fit": mixed("y ~ x + (1 | g) + (1 | h)", solver="iterative").fit(),
        "discrete fit": mixed("count ~ x + (1 | g)", family="poisson", relations={"g": catalogue.ring()}).fit(),
        "robust fit": mixed("y ~ x + (1 | g)", family="student_t").fit(),
        "structured fit": mixed("y ~ x + (1 | g)", variance_by="f", ar1=("time", "g")).fit(),
        "given fit": hb.MixedModel("milk ~ (1 | animal)", herd.records, relations={"animal": single_step}).fit(
            given={"sd_animal": 1, "sigma": 2}
        ),
        "mixed posterior": mixed("y ~ x + f + I(x^2) + (1 | g)", priors=shrunk).sample(60, **CHAINS),
        "hierarchy": results.every_operation().sample(60, **CHAINS),
        "many series": results.driven(None).sample(
            results.series(), inputs=np.arange(12), many=True, draws=60, **CHAINS
        ),
        "ising": hb.graphical.Ising([("a", "b", 2), ("c", "a", -1)], 0.3, {"c": 1}).sample(60, **CHAINS),
        "gh posterior": hb.GH.sample_posterior(data.y, family="nig", draws=60, **CHAINS),
        "metropolis": catalogue.SAMPLERS["random walk"](60, **CHAINS),
        **{name: catalogue.SAMPLERS[name](60, **CHAINS) for name in ("potts", "gibbs")},
    }


def main():
    warnings.simplefilter("ignore", hb.ConvergenceWarning)
    found = {name.replace(" ", "-"): result for name, result in examples().items()}
    for old in FOLDER.glob("*.hb"):
        old.unlink()
    for name, result in found.items():
        result.save(FOLDER / f"{name}.hb")
    save(parts(), FOLDER / "parts.hb")
    expected = {name: figures(result) for name, result in found.items()} | {"parts": list(map(describe, parts()))}
    lines = ",\n".join(f" {json.dumps(name)}: {json.dumps(values)}" for name, values in expected.items())
    (FOLDER / "figures.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main()
