"""Heritabilities, reliabilities and marker effects, against dense algebra."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import hbcore as hb
from tests.mixed.related_cases import build, oracle_of, population
from tests.oracles.related import DenseRelated, maximum


def test_heritability_and_its_error_come_from_the_dense_likelihood():
    model, dense = build("pedigree", "animal", n=160)
    fit = model.fit()
    oracle = oracle_of(fit, dense)

    def loglik(x):  # the heritability within herds, that variance, and the herds'
        return oracle.solve({"animal": x[0] * x[1], "herd": x[2]}, np.sqrt((1 - x[0]) * x[1]))["loglik"]

    best, steps = maximum(loglik, [0.4, 1, 0.2]), 1e-3 * np.eye(3)
    corners = [(1, 1), (1, -1), (-1, 1), (-1, -1)]
    hessian = [[sum(s * t * loglik(best + s * a + t * b) for s, t in corners) / 4e-6 for a in steps] for b in steps]
    want = best[0], np.sqrt(-np.linalg.inv(hessian)[0, 0])
    assert_allclose(fit.heritability(exclude="herd").loc["animal"], want, rtol=1e-3)


def test_other_ratios_follow_from_the_variances():
    given = {"sd_animal": 2, "sd_pe": 1, "sd_herd": [3, 1], "sigma": 2}
    fit = build("pedigree", "repeatability")[0].fit(given=given)
    assert_allclose(fit.repeatability(exclude=["herd"]).estimate, 5 / 9)
    assert_allclose(fit.heritability(at={"x": [0.0, 2.0]}).estimate, [4 / 18, 4 / 22])
    with pytest.raises(ValueError, match="at="):
        fit.heritability()
    with pytest.raises(ValueError, match="no correlated"):
        fit.genetic_correlations()
    fit = build("genomic", "regression")[0].fit()
    want = fit.components.loc[("animal", "Intercept", "x"), ["sd_corr", "sd_corr_se"]]
    assert_allclose(fit.genetic_correlations().loc[("Intercept", "x")], want)
    data = population(80)[0]
    fit = build("pedigree", "animal", data=data.assign(y=data.y > 0), family="binomial")[0].fit(
        given={"sd_animal": 1, "sd_herd": 1}
    )
    assert_allclose(fit.heritability().estimate, 1 / (2 + np.pi**2 / 3))


def test_errors_of_two_traits_ratios_come_from_the_dense_likelihood():
    herd = hb.datasets.simulate_herd(100, lactations=2, genetic_correlation=0.5, rng=2)
    data, A = herd.records, herd.pedigree.relationship()
    fit = hb.MixedModel("cbind(milk, fat) ~ (1 | animal)", data, relations={"animal": herd.pedigree}).fit()
    trait, n = np.repeat([0, 1], len(data)), len(data)
    columns = [(np.tile(A.index.get_indexer(data.animal.astype(str)), 2), trait == a) for a in (0, 1)]
    oracle = DenseRelated(np.r_[data.milk, data.fat], np.eye(2)[trait], {"animal": (A, columns)})
    G, R = fit.cov["animal"].to_numpy(), fit.residual_cov.to_numpy()
    totals = (G + R).diagonal()

    def loglik(x):  # two heritabilities, the genetic and residual correlations, and two relative variances
        G, R = (
            np.where(np.eye(2), 1, r) * np.sqrt(np.outer(share * x[4:] * totals, share * x[4:] * totals))
            for share, r in ((x[:2], x[2]), (1 - x[:2], x[3]))
        )
        return oracle.solve({"animal": G}, np.kron(R, np.eye(n)))["loglik"]

    best = np.r_[G.diagonal() / totals, [M[0, 1] / np.sqrt(M[0, 0] * M[1, 1]) for M in (G, R)], 1, 1]
    steps, hessian = 1e-3 * np.eye(6), np.zeros((6, 6))
    for i, j in zip(*np.tril_indices(6), strict=True):
        corners = [s * t * loglik(best + s * steps[i] + t * steps[j]) for s in (1, -1) for t in (1, -1)]
        hessian[i, j] = hessian[j, i] = sum(corners) / 4e-6
    found = np.vstack([fit.heritability().loc[["milk", "fat"]], fit.genetic_correlations().loc[[("milk", "fat")]]])
    assert_allclose(found, np.c_[best, np.sqrt(-np.linalg.inv(hessian).diagonal())][:3], rtol=2e-3)


def test_reliabilities_allow_for_inbreeding():
    model, dense = build("pedigree", "animal")
    fit, inbreeding = model.fit(), population(80)[1]["pedigree"].inbreeding
    want, table = oracle_of(fit, dense).solve(fit.cov, fit.sigma), fit.breeding_values()
    assert inbreeding.max() > 0.1
    assert table.value.is_monotonic_decreasing
    assert list(table["rank"]) == [1 + sum(table.value > value + 1e-9) for value in table.value]
    reliability = 1 - want["pev"]["animal"] / (fit.cov["animal"].iloc[0, 0] * (1 + inbreeding))
    assert_allclose(table.reliability[inbreeding.index.astype(int)], reliability, atol=1e-8)


def test_marker_effects_are_the_ridge_regression():
    herd = hb.datasets.simulate_herd(120, n_markers=50, rng=1)
    data, genomic = herd.records, hb.GenomicRelationship(herd.genotypes)
    model = hb.MixedModel("milk ~ (1 | animal)", data, relations={"animal": genomic})
    p = herd.genotypes.mean() / 2
    W = np.c_[np.ones(len(data)), (herd.genotypes - 2 * p).loc[data.animal]]
    penalty = np.diag(np.r_[0, np.full(50, 4 * (2 * p @ (1 - p)))])
    want = np.linalg.solve(W.T @ W + penalty, W.T @ data.milk)[1:]
    assert_allclose(model.fit(given={"sd_animal": 2, "sigma": 4}).marker_effects(), want, atol=1e-9)
