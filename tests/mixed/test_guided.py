"""The guided transition, which a model gets when its one factorisation is dear, against quadrature."""

import numpy as np
import pytest
from scipy import special

import hbcore as hb
from tests.oracles.calibration import assert_means


@pytest.mark.parametrize(("heritability", "warmup"), [(0.3, 200), (0.0, 200), (0.3, 40)])
def test_the_posterior_of_an_animal_model(heritability, warmup):
    herd = hb.datasets.simulate_herd(1500, heritability=heritability, rng=2)
    data = herd.records
    priors = {"beta": hb.Normal(0, 1e4), "sd_animal": hb.HalfNormal(5), "sigma": hb.HalfNormal(5)}
    model = hb.MixedModel("milk ~ (1 | animal)", data, relations={"animal": herd.pedigree}, priors=priors)
    assert model._form.layout.cost > 5e4

    values, vectors = np.linalg.eigh(herd.pedigree.relationship(data.animal))
    y, x = vectors.T @ data.milk, vectors.sum(axis=0)
    a, s = (axis.ravel() for axis in np.meshgrid((np.arange(90) + 0.5) / 12, np.linspace(1, 7, 90)))
    w = 1 / (np.outer(a * a, values) + (s * s)[:, None])
    deviance = -np.log(w).sum(axis=1) + np.log(w @ x**2) + w @ y**2 - (w @ (x * y)) ** 2 / (w @ x**2)
    mass = special.softmax(-deviance / 2 - (a * a + s * s) / 50)

    post = model.sample(2000, chains=2, warmup=warmup, rng=1)
    draws = {"a": post["sd_animal"][..., 0], "s": post["sigma"], "beta": post["beta"][..., 0]}
    want = {"a": mass @ a, "s": mass @ s, "beta": mass @ ((w @ (x * y)) / (w @ x**2))}
    for name, grid in (("a", a), ("s", s)):
        draws[f"spread of {name}"], want[f"spread of {name}"] = (
            (draws[name] - want[name]) ** 2,
            mass @ (grid - want[name]) ** 2,
        )
    assert_means(draws, want)
