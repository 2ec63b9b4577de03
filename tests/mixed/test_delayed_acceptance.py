"""Delayed acceptance, which a model gets when its one factorisation is expensive, against quadrature."""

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


@pytest.mark.parametrize("draws", [2000, pytest.param(50_000, marks=pytest.mark.slow)])
def test_the_end_of_a_bent_ridge(draws):
    """The data fix the sum of the genetic and the permanent variance far better than either."""
    herd = hb.datasets.simulate_herd(1200, n_herds=1, lactations=3, rng=1)
    data = herd.records.assign(cow=herd.records.animal)
    priors = {"beta": hb.Normal(0, 1e4), **dict.fromkeys(["sd_animal", "sd_cow", "sigma"], hb.HalfNormal(5))}
    model = hb.MixedModel("milk ~ (1 | animal) + (1 | cow)", data, relations={"animal": herd.pedigree}, priors=priors)
    assert model._form.layout.cost > 5e4

    by_cow = data.groupby("cow").milk
    assert (by_cow.size() == 3).all()
    values, vectors = np.linalg.eigh(herd.pedigree.relationship(by_cow.mean().index))
    y, x = vectors.T @ by_cow.mean(), vectors.sum(axis=0)
    axes = np.linspace(1, 5, 30), (np.arange(40) + 0.5) / 10, np.linspace(3.5, 4.6, 18)
    a, c, s = (axis.ravel() for axis in np.meshgrid(*axes))
    w = 1 / (np.outer(a * a, values) + (c * c + s * s / 3)[:, None])
    deviance = -np.log(w).sum(axis=1) + np.log(w @ x**2) + w @ y**2 - (w @ (x * y)) ** 2 / (w @ x**2)
    deviance += 4 * len(y) * np.log(s) + 2 * by_cow.var().sum() / (s * s)
    mass = special.softmax(-deviance / 2 - (a * a + c * c + s * s) / 50)

    post = model.sample(draws, rng=1, latent_memory=1e6)
    cow = post["sd_cow"][..., 0]
    found = {"a": post["sd_animal"][..., 0], "c": cow, "s": post["sigma"], "end": 1.0 * (cow < 0.6)}
    assert_means(found, {"a": mass @ a, "c": mass @ c, "s": mass @ s, "end": mass @ (c < 0.6)})
