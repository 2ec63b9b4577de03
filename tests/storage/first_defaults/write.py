"""Posteriors that lean on their default priors.

The files here were written by running this with hbcore 0.1.0, and priors.json has the `priors` that it gave them.
"""

import warnings
from pathlib import Path

import numpy as np

import hbcore as hb

FOLDER = Path(__file__).parent


def models():
    rng, g = np.random.default_rng(0), np.arange(120) % 3
    x, z, f = rng.normal(size=120), rng.normal(size=120), np.where(np.arange(120) < 2, "rare", "usual")
    binary = {"y": (rng.logistic(size=120) < 15 * x) & (f != "rare"), "x": x, "z": z, "f": f, "g": g}
    far = np.arange(120) == 0
    real = {"y": x + g + 1e5 * far + rng.normal(size=120), "v": z + g + 1e5 * far, "x": x, "g": g}
    weights = np.where(far, 1e-10, 1)
    some = {"beta": {"Intercept": hb.Normal(0, 50)}}
    return {
        "binary": hb.MixedModel("y ~ x + f + (1 | g)", binary, family="binomial"),
        "partly-stated": hb.MixedModel("y ~ x + f", binary, family="binomial", link="probit", priors=some),
        "shrunk": hb.MixedModel("y ~ x + z + f", binary, family="binomial", priors={"beta": {"z": hb.Lasso()}}),
        "outlier": hb.MixedModel("y ~ x + (1 | g)", real, family="student_t"),
        "known-errors": hb.MixedModel("y ~ x + (1 | g)", real, known_se=weights**-0.5),
        "chunks": hb.MixedModel("y ~ x + (1 | g)", iter([real | {"w": weights}]), weights="w"),
        "traits": hb.MixedModel("cbind(y, v) ~ x + (1 | g)", real, weights=weights),
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name, model in models().items():
        model.sample(200, chains=1, thin=5, rng=1, progress=False).save(FOLDER / f"{name}.hb")
