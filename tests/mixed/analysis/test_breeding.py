"""Heritabilities, reliabilities and marker effects, against dense algebra."""

import numpy as np
import pandas as pd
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


def inbred_lines(n=60, m=150):
    """Markers coded 0/1, and two records on each line but the last ten."""
    rng = np.random.default_rng(0)
    markers = pd.DataFrame((rng.random((n, m)) < rng.uniform(0.1, 0.9, m)).astype(int), np.arange(n) + 1)
    genetic, line = markers @ rng.normal(size=m), np.tile(markers.index[:-10], 2)
    data = pd.DataFrame({"line": line, "x": rng.normal(size=len(line))})
    data["y"] = (1 + data.x / 2) * genetic[line].to_numpy() / genetic.std() + rng.normal(size=len(line))
    return markers, data.assign(z=data.y + rng.normal(size=len(line)), sick=data.y > data.y.median())


def centred_results(K, data, variance, sigma):
    """The heritability among the recorded lines, and the reliabilities of differences from the mean of all."""
    Z, n = np.eye(len(K))[data.line - 1], len(K)
    G, centring = variance * np.asarray(K), np.eye(n) - 1 / n
    inverse = np.linalg.inv(Z @ G @ Z.T + sigma**2 * np.eye(len(Z)))
    P = inverse - np.outer(inverse.sum(axis=0), inverse.sum(axis=0)) / inverse.sum()
    seen = Z.any(axis=0)
    among = G[np.ix_(seen, seen)]
    pairs = np.add.outer(among.diagonal(), among.diagonal()) - 2 * among  # the variances of differences
    genetic = pairs[np.triu_indices(seen.sum(), 1)].mean() / 2
    explained = centring @ G @ Z.T @ P @ Z @ G @ centring
    return genetic / (genetic + sigma**2), explained.diagonal() / (centring @ G @ centring).diagonal()


@pytest.mark.parametrize("m", [30, 150])
def test_heritability_and_reliabilities_are_free_of_the_coding(m):
    markers, data = inbred_lines(m=m)
    products, signs = markers @ markers.T, 2 * markers - 1
    codings = [hb.GenomicRelationship(calls) for calls in (2 * markers, markers, signs, 1 - markers)]
    codings += [
        hb.GenomicRelationship(2 * markers, frequencies=0.5),
        products,
        1e-6 * products,
        signs @ signs.T + 5 * m,
    ]
    if m > len(markers):
        codings.append(hb.Relationship(markers.index, precision=np.linalg.inv(products)))
    fits = [hb.MixedModel("y ~ (1 | line)", data, relations={"line": relation}).fit() for relation in codings]
    share, reliability = centred_results(products, data, fits[5].cov["line"].iloc[0, 0], fits[5].sigma)
    assert 0.1 < share < 0.9
    for fit in fits:
        assert_allclose(fit.heritability().iloc[0], [share, fits[0].heritability().se.iloc[0]], atol=1e-4)
        assert_allclose(fit.breeding_values().reliability.sort_index(), reliability, atol=1e-4)
        assert_allclose(fit.icc(), share, atol=1e-4)


@pytest.mark.parametrize(
    ("formula", "options", "given"),
    [
        ("y ~ x + (x | line)", {}, {"var_line": [[0.04, 0.01], [0.01, 0.02]], "sigma": 1}),
        ("y ~ x + (x | line)", {"solver": "iterative"}, {"var_line": [[0.04, 0.01], [0.01, 0.02]], "sigma": 1}),
        ("cbind(y, z) ~ (1 | line)", {}, {"var_line": [[0.04, 0.01], [0.01, 0.02]], "var_residual": np.eye(2)}),
        ("sick ~ (1 | line)", {"family": "binomial"}, {"sd_line": 0.2}),
    ],
)
def test_reliabilities_are_centred_in_every_kind_of_model(formula, options, given):
    markers, data = inbred_lines()
    products, centred = markers @ markers.T, markers - markers.mean()
    want = hb.MixedModel(
        formula, data, relations={"line": centred @ centred.T}, family=options.get("family", "gaussian")
    )
    want, relations = want.fit(given=given), [hb.Relationship(markers.index, precision=np.linalg.inv(products))]
    for relation in relations if "solver" in options else [*relations, products]:
        found = hb.MixedModel(formula, data, relations={"line": relation}, **options).fit(given=given)
        # Probes have an error, and the intercept of a binary model is no mode, so that its weights differ a little.
        tolerance = 0.03 if "solver" in options else 0.003 if "family" in options else 1e-7
        for effect in found.cov["line"]:
            tables = [fit.breeding_values(effect=effect).reliability.sort_index() for fit in (found, want)]
            assert_allclose(*tables, atol=tolerance)


def test_a_posterior_measures_lines_from_their_mean():
    markers, data = inbred_lines()
    products = markers @ markers.T
    post = hb.MixedModel("y ~ (1 | line)", data, relations={"line": products}).sample(300, chains=2, rng=1)
    variances, sigmas = post["sd_line"].ravel() ** 2, post["sigma"].ravel()
    share, reliability = centred_results(products, data, variances.mean(), np.sqrt(np.mean(sigmas**2)))
    unit = share / (1 - share) * np.mean(sigmas**2) / variances.mean()
    assert_allclose(post.heritability()["mean"], np.mean(unit * variances / (unit * variances + sigmas**2)))
    assert_allclose(post.breeding_values().reliability.sort_index(), reliability, atol=1e-8)


def test_a_pedigree_keeps_the_textbook_heritability_in_any_form():
    data, relations = population(80)
    pedigree, A = relations["pedigree"], relations["covariance"]
    inverse = hb.Relationship(pedigree.ids, precision=pedigree.inverse() / 7)
    untuned = hb.SingleStep(pedigree, relations["genomic"], blend=1, tune=False)
    reliabilities = []
    for relation, unit in (pedigree, 1), (A, 1), (A / 2, 0.5), (inverse, 7), (untuned, 1):
        model = hb.MixedModel("y ~ (1 | animal)", data, relations={"animal": relation})
        fit = model.fit(given={"var_animal": 1 / unit, "sigma2": 3})
        assert_allclose(fit.heritability().estimate, 0.25)
        reliabilities.append(fit.breeding_values().reliability.sort_index())
        assert_allclose(reliabilities[-1], reliabilities[0], atol=1e-8)


def test_single_step_without_tuning_allows_for_inbred_lines():
    markers, data = inbred_lines()
    genomic, unrelated = hb.GenomicRelationship(2 * markers), hb.Pedigree(markers.index, np.zeros(len(markers)))
    joint = hb.SingleStep(unrelated, genomic, blend=0.05, tune=False)
    fit = hb.MixedModel("y ~ (1 | line)", data, relations={"line": joint}).fit(given={"sd_line": 1, "sigma": 1})
    want = centred_results(0.95 * genomic.to_frame() + 0.05 * np.eye(len(markers)), data, 1, 1)[0]
    assert_allclose(fit.heritability().estimate, want)


@pytest.mark.parametrize("variance_by", [None, "early"])
def test_the_units_of_weights_change_no_share(variance_by):
    data, relations = population(80)
    data = data.assign(early=data.lactation.astype(str) == "1")
    options = {"relations": {"animal": relations["pedigree"]}, "variance_by": variance_by}
    fits = [hb.MixedModel("y ~ (1 | animal)", data, weights=c * data.w, **options).fit() for c in (1, 1e-4, 1e4)]
    genetic = fits[0].cov["animal"].iloc[0, 0]
    inverse = (1 / data.w).mean() if variance_by is None else (1 / data.w).groupby(data.early).mean().to_numpy()
    want = genetic / (genetic + np.ravel(fits[0].sigma) ** 2 * inverse)
    for fit in fits:
        assert_allclose(fit.heritability().estimate, want, atol=1e-5)
        assert_allclose(fit.repeatability(), fits[0].repeatability(), atol=1e-4)


def test_data_in_chunks_give_the_same_shares():
    data, formula = population(80)[0], "y ~ x + (1 | animal)"
    sums = hb.CrossProducts(formula, weights="w").update(data[:50]).update(data[50:])
    whole = hb.MixedModel(formula, data, weights="w")
    assert_allclose(sums.model().fit().repeatability(), whole.fit().repeatability(), atol=1e-5)


def test_reliabilities_from_draws_are_centred_too():
    markers, data = inbred_lines()
    centred = markers - markers.mean()
    products = centred @ centred.T
    found, want = (
        hb.MixedModel("y ~ (1 | line)", data, relations={"line": relation}, family="student_t")
        .sample(1000, chains=2, rng=1)
        .breeding_values()
        .reliability
        for relation in (products + products.iloc[0, 0], products)
    )
    assert abs((found - want).mean()) < 0.05 < want.mean() / 4  # uncentred, they would be half as large
