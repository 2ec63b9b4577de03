"""`relations=` and `given=`, against dense algebra."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special

import hbcore as hb
from tests.mixed.related_cases import KINDS, MODELS, assert_matches, build, nearby, oracle_of, population
from tests.oracles.calibration import assert_calibrated, assert_means
from tests.oracles.related import DenseRelated


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("kind", KINDS)
def test_gaussian_fits_are_the_dense_maximum(kind, name):
    restricted = len(kind) % 3 > 0
    model, dense = build(kind, name, **({"weights": "w"} if len(name) % 2 else {}))
    fit, data, generator = model.fit("reml" if restricted else "ml"), population(80)[0], np.random.default_rng(1)
    oracle = oracle_of(fit, dense)
    assert fit.converged
    assert fit.n_obs == len(data)
    assert_allclose(fit.predict(data), assert_matches(fit, oracle, restricted), atol=1e-7)
    for _ in range(3):
        sigma = fit.sigma * (1 + 0.002 * generator.normal())
        assert oracle.solve(nearby(fit.cov, generator), sigma, restricted)["loglik"] < fit.loglik + 1e-8


@pytest.mark.parametrize("name", ["animal", "regression", "maternal", "two relations"])
@pytest.mark.parametrize(
    ("kind", "family"), [("pedigree", "binomial"), ("genomic", "poisson"), ("few markers", "binomial")]
)
def test_laplace_fits_are_the_dense_maximum(kind, family, name):
    data, generator = population(80)[0], np.random.default_rng(2)
    data = data.assign(y=data.y > data.y.median() if family == "binomial" else generator.poisson(np.exp(data.y / 2)))
    model, dense = build(kind, name, data=data, family=family)
    fit = model.fit(quadrature=1)
    oracle = oracle_of(fit, dense)
    value, modes = oracle.laplace(fit.cov, fit.fixed, family)
    assert fit.converged
    assert_allclose(fit.loglik, value, atol=1e-6)
    assert_allclose(fit.random["animal"].to_numpy().ravel(), modes["animal"], atol=1e-5)
    for _ in range(2):
        assert oracle.laplace(nearby(fit.cov, generator), fit.fixed, family)[0] < fit.loglik + 1e-6
    again = model.fit(quadrature=1, given={f"var_{group}": G for group, G in fit.cov.items()})
    assert again.converged
    assert_allclose(again.fixed, fit.fixed, atol=1e-4)


def genetic_unit(kind, columns):
    """One for a pedigree. For markers, the expected sample variance of the recorded animals' effects."""
    data, relations = population(80)
    if kind in ("pedigree", "single step"):
        return 1
    ids = data[columns].stack().dropna().astype(int).astype(str).unique()
    K = relations[kind].to_frame().loc[ids, ids].to_numpy()
    return np.trace(K - K.mean(axis=0)) / (len(K) - 1)


@pytest.mark.parametrize("kind", ["pedigree", "genomic"])
def test_given_variances_are_used_as_they_are(kind):
    model, dense = build(kind, "maternal", weights="w")
    fit = model.fit(given={"sd_animal": [0.5, 0.2], "corr_animal": -0.4, "sd_nurse": 0, "sigma": 0.8})
    assert_allclose(fit.cov["animal"], [[0.25, -0.04], [-0.04, 0.04]])
    assert fit.sigma == pytest.approx(0.8)
    assert fit.n_parameters == 2
    assert "given" in str(fit)
    assert_matches(fit, oracle_of(fit, dense))
    same = model.fit(given={"var_animal": fit.cov["animal"].iloc[::-1], "var_nurse": 0, "sigma2": 0.64})
    assert_allclose(same.refit(population(80)[0].y).random["animal"], fit.random["animal"], atol=1e-12)
    unit, residual = genetic_unit(kind, ["animal", "dam"]), 0.64 * np.mean(1 / population(80)[0].w)
    assert_allclose(fit.heritability().estimate, np.array([0.25, 0.04]) / (0.25 + 0.04 - 0.04 + residual / unit))
    assert fit.heritability().se.isna().all()
    assert np.isinf(fit.tests().df).all()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"sd_animal": 1, "corr_animal": 0, "sigma": 1}, "each of Intercept, x"),
        ({"sd_animal": [1, 1], "corr_animal": 1.2, "sigma": 1}, "semi-definite"),
        ({"var_animal": np.eye(2), "sigma": 0}, "sigma"),
        ({"var_animal": np.eye(2), "sd_animal": [1, 1], "sigma": 1}, "both"),
        ({"sd_animl": [1, 1]}, "sd_animal"),
    ],
)
def test_bad_given_variances_are_named(given, message):
    with pytest.raises(ValueError, match=message):
        build("pedigree", "regression")[0].fit(given=given)


@pytest.mark.parametrize("kind", ["pedigree", "genomic", "few markers", "single step"])
@pytest.mark.parametrize("keys", [("animal",), ("animal", "dam")])
def test_two_traits_are_the_dense_maximum(kind, keys):
    (data, relations), generator = population(80), np.random.default_rng(3)
    data = data.assign(z=(0.5 * data.y + np.sin(data.animal) + generator.normal(size=len(data))).where(data.w < 1.4))
    formula = "cbind(y, z) ~ x + " + " + ".join(f"(1 | {key})" for key in keys)
    model = hb.MixedModel(formula, data, relations={keys: relations[kind]})
    fit, K = model.fit(), relations[kind].relationship() if kind == "pedigree" else relations[kind].to_frame()
    row, trait = np.nonzero(data[["y", "z"]].notna())
    columns = [(K.index.get_indexer(data[key].astype(str))[row], trait == a) for a in (0, 1) for key in keys]
    X = np.hstack([np.c_[np.ones(len(row)), data.x[row]] * np.c_[trait == a] for a in (0, 1)])
    oracle = DenseRelated(data[["y", "z"]].to_numpy()[row, trait], X, {"animal": (K, columns)})

    def solve(cov):
        return oracle.solve(cov, np.asarray(cov["Residual"])[trait[:, None], trait] * (row[:, None] == row))

    cov = {"animal": fit.cov["animal"], "Residual": fit.residual_cov}
    want = solve(cov)
    assert fit.converged
    assert all(solve(nearby(cov, generator))["loglik"] < fit.loglik + 1e-8 for _ in range(3))
    for each in fit, model.fit(given={"var_animal": cov["animal"], "var_residual": cov["Residual"]}):
        assert_allclose(each.loglik, want["loglik"], atol=1e-6)
        assert_allclose(each.random["animal"].to_numpy().ravel(), want["random"]["animal"], atol=1e-6)
        assert_allclose(each.random_se["animal"].to_numpy().ravel() ** 2, want["pev"]["animal"], atol=1e-6)
    assert_allclose(fit.predict(data)[row, trait], X @ want["beta"] + oracle.Z["animal"] @ want["random"]["animal"])
    G = genetic_unit(kind, list(keys)) * cov["animal"].to_numpy()[len(keys) :, len(keys) :]
    assert_allclose(np.ravel(fit.heritability().estimate["z"]), G.diagonal() / (np.tril(G).sum() + cov["Residual"].z.z))


def test_two_traits_have_one_posterior_by_loadings_or_precision():
    data, relations = population(40)
    data = data.assign(z=(data.x + np.sin(data.animal)).where(data.w < 1.4))
    first, second = (
        hb.MixedModel("cbind(y, z) ~ (1 | animal)", data, relations={"animal": relation}).sample(500, rng=1)
        for relation in (relations["pedigree"], relations["pedigree"].relationship())
    )
    names = ["sigma", "sd_animal", "corr_animal", "corr_residual", "u_animal"]
    errors = {name: hb.diagnose(first[name]).mcse for name in names}
    assert_means(second, {name: first.mean(name) for name in names}, exact_error=errors)
    genetic = second["sd_animal"] ** 2
    assert_allclose(second.genetic_correlations()["mean"], second.mean("corr_animal")[0, 1])
    assert_allclose(second.heritability()["mean"], (genetic / (genetic + second["sigma"] ** 2)).mean(axis=(0, 1)))


@pytest.mark.parametrize("options", [{"family": "student_t"}, {"effects": {"herd": "student_t"}}])
def test_heavy_tails_give_one_answer_by_loadings_or_precision(options):
    models = [build(kind, "animal", n=40, **options)[0] for kind in ("pedigree", "covariance")]
    first, second = (model.fit().breeding_values() for model in models)
    assert_allclose(first.loc[:, :"rank"], second.loc[first.index, :"rank"], atol=2e-3)
    first, second = (model.sample(500, rng=1) for model in models)
    errors = {name: hb.diagnose(first[name]).mcse for name in ("sigma", "sd_animal", "beta")}
    assert_means(second, {name: first.mean(name) for name in errors}, exact_error=errors, fewest_effective=100)


@pytest.mark.parametrize(("step", "phi"), [(1, -0.3), (0.5, 0.4)])
def test_given_residual_structures(step, phi):
    data, relations = population(80)
    data = data.assign(time=step * data.lactation)
    options = {"relations": {"animal": relations["pedigree"]}, "variance_by": "diet", "ar1": ("time", "animal")}
    sigma = pd.Series({"supplement": 2.0, "control": 1.0})
    fit = hb.MixedModel("y ~ x + (1 | animal)", data, **options).fit(given={"sd_animal": 1, "sigma": sigma, "phi": phi})
    sd, animal, time = sigma[data.diet].to_numpy(), data.animal.to_numpy(), data.time.to_numpy(float)
    R = np.outer(sd, sd) * (animal[:, None] == animal) * phi ** np.abs(time[:, None] - time)
    want = oracle_of(fit, build("pedigree", "animal")[1]).solve({"animal": 1}, R)
    assert_allclose(fit.loglik, want["loglik"], atol=1e-7)
    assert_allclose(fit.random["animal"].Intercept, want["random"]["animal"], atol=1e-8)
    assert_allclose(fit.heritability().estimate["animal"][["control", "supplement"]], [1 / 2, 1 / 5])


@pytest.mark.parametrize("name", ["animal", "maternal"])
def test_given_variances_by_iteration(name):
    model = build("pedigree", name)[0]
    direct = model.fit()
    given = {f"var_{group}": G for group, G in direct.cov.items()} | {"sigma": direct.sigma}
    model = build("pedigree", name)[0]
    model._form.solver = "iterative"
    fit = model.fit(given=given)
    assert fit.solver == "iterative"
    assert_allclose(fit.random["animal"], direct.random["animal"], atol=1e-5)


@pytest.mark.parametrize("kind", ["pedigree", "genomic"])
def test_predictions_find_animals_without_records(kind):
    fit = pickle.loads(pickle.dumps(build(kind, "maternal")[0].fit()))
    new = pd.DataFrame({"x": 0.0, "animal": ["71", "999", "1"], "dam": [2, 4, np.nan], "nurse": np.nan})
    u = fit.random["animal"]
    want = [u.loc[71, "Intercept"] + u.loc[2, "dam"], u.loc[4, "dam"], u.loc[1, "Intercept"]]
    assert min(map(abs, want)) > 1e-4
    assert_allclose(fit.predict(new) - fit.fixed["Intercept"], want)


@pytest.mark.parametrize("name", ["maternal", "uncorrelated dam"])
@pytest.mark.parametrize("code", [0, "0", "NA", "."])
def test_unknown_dams_may_be_written_as_in_a_pedigree(name, code):
    data = population(80)[0]
    dams = data.dam.astype(object).map(lambda dam: code if pd.isna(dam) else type(code)(dam))
    fit = build("pedigree", name, data=data.assign(dam=dams, nurse=dams))[0].fit()
    assert fit.n_obs == len(data)
    assert_allclose(fit.loglik, build("pedigree", name)[0].fit().loglik, atol=1e-8)


def test_ids_and_matrices_are_joined_or_refused():
    data, relations = population(80)
    pedigree, A = relations["pedigree"], relations["pedigree"].relationship()

    def loglik(relation, **columns):
        return hb.MixedModel("y ~ (1 | animal)", data.assign(**columns), relations={"animal": relation}).fit().loglik

    padded = hb.Pedigree(pedigree.to_frame().apply(lambda ids: ids.str.zfill(5)))
    same = [loglik(padded), loglik(padded, animal=data.animal * 1.0), loglik(pedigree, animal=data.animal.astype(str))]
    same += [loglik(A.sample(frac=1, random_state=0)), loglik(1e6 * A), loglik(1e-6 * A)]
    same += [loglik(hb.Relationship(A.index, precision=np.linalg.inv(c * A))) for c in (1e-6, 1e6)]
    assert_allclose(same, loglik(pedigree), atol=1e-7)
    with pytest.raises(ValueError, match="ambiguous"):
        loglik(padded.with_founders(["2"]))
    strangers = data.animal.where(data.animal > 4, data.animal + 900)
    with pytest.raises(ValueError, match=r"2 ids that the pedigree lacks \(902, 904\)"):
        loglik(pedigree, animal=strangers)
    assert np.isfinite(loglik(pedigree.with_founders(strangers), animal=strangers))
    with pytest.raises(ValueError, match="not symmetric"):
        loglik(A + np.triu(A, 1))
    for keys, message in [(["anmal"], "animal"), (["animal", ("animal", "dam")], "twice")]:
        with pytest.raises(ValueError, match=message):
            hb.MixedModel("y ~ (1 | animal) + (1 | dam)", data, relations=dict.fromkeys(keys, pedigree))


def test_results_keep_the_kind_of_id_that_the_data_have():
    data, relations = population(80)
    pedigree = relations["pedigree"]
    padded = hb.Pedigree(pedigree.to_frame().apply(lambda ids: ids.str.zfill(5)))

    def values(relation, ids):
        fit = hb.MixedModel("y ~ (1 | animal)", data.assign(animal=ids), relations={"animal": relation}).fit()
        return fit.breeding_values().value

    want = values(pedigree, data.animal.astype(str))[data.animal.astype(str)]
    for relation, ids in [(pedigree, data.animal), (padded, data.animal), (padded, data.animal * 1.0)]:
        assert_allclose(ids.map(values(relation, ids)), want, atol=1e-6)
    for extra in ["bull"], ["900", "0900"], ["9" * 19]:  # no integer could stand for these
        found = values(pedigree.with_founders(extra), data.animal)
        assert_allclose(found[[*data.animal.astype(str), *extra]], [*want, *[0] * len(extra)], atol=1e-6)


@pytest.mark.parametrize(
    ("formula", "by_precision"),
    [("y ~ (1 | animal)", False), ("y ~ (x | animal)", True), ("cbind(y, w) ~ (1 | animal)", True)],
)
def test_the_units_of_a_relation_change_only_its_variance(formula, by_precision):
    data, relations = population(40)
    A, inverse = relations["covariance"], relations["pedigree"].inverse()

    def results(c):
        relation = hb.Relationship(relations["pedigree"].ids, precision=inverse / c) if by_precision else c * A
        model = hb.MixedModel(formula, data, relations={"animal": relation})
        return model.fit(), model.sample(400, chains=2, rng=1)

    fit, post = results(1)
    errors = {name: hb.diagnose(post[name]).mcse for name in ("sd_animal", "sigma")}
    for c in 1e-12, 1e12:
        other_fit, other = results(c)
        assert_allclose(other_fit.loglik, fit.loglik, atol=1e-5)
        assert_allclose(other_fit.random["animal"], fit.random["animal"], atol=1e-3)
        for name, unit in ("sd_animal", c**-0.5), ("sigma", 1):
            assert (np.abs(other.mean(name) / unit - post.mean(name)) < 6.5 * errors[name]).all()
        spreads = [each.overall_effects({"animal": [999], "x": [0.0]}, rng=1).std() for each in (other, post)]
        assert_allclose(*spreads, rtol=0.3)
        shares = [each.heritability(at={"x": [0.0]}).estimate for each in (other_fit, fit)]
        assert_allclose(*shares, atol=1e-4)


def test_a_sire_model_needs_only_the_sires_ancestors():
    data, relations = population(80)
    pedigree = relations["pedigree"]
    data = data.assign(sire=data.animal.astype(str).map(pedigree.to_frame().set_index("id").sire))
    sires, known = pedigree.prune(data.sire.dropna()), data.dropna(subset="sire")
    fit, whole = (hb.MixedModel("y ~ x + (1 | sire)", data, relations={"sire": p}).fit() for p in (sires, pedigree))
    terms = {"sire": (sires.relationship(), [(sires.ids.get_indexer(known.sire), 1.0)])}
    assert fit.n_obs == len(known) < len(data)
    assert not fit.singular
    want = DenseRelated(known.y, np.c_[np.ones(len(known)), known.x], terms).solve(fit.cov, fit.sigma)
    assert_allclose([fit.loglik, whole.loglik], want["loglik"], atol=1e-7)
    assert_allclose(fit.random["sire"].Intercept, want["random"]["sire"], atol=1e-7)
    assert_allclose(whole.random["sire"].loc[sires.ids], fit.random["sire"], atol=1e-4)


def test_variances_that_the_relation_cannot_separate_are_named():
    data, relations = population(80)
    founders, relations = data[data.dam.isna()], {"animal": relations["pedigree"]}
    single = hb.MixedModel("y ~ (1 | animal)", founders.drop_duplicates("animal"), relations=relations)
    with pytest.raises(ValueError, match="no two of them are related"):
        single.fit()
    assert single.fit(given={"sd_animal": 1, "sigma": 1}).converged
    with pytest.warns(UserWarning, match="only its sum with pe"):
        hb.MixedModel("y ~ (1 | animal) + (1 | pe)", founders, relations=relations).fit()
    with pytest.raises(ValueError, match="already give each level"):
        hb.MixedModel("y ~ factor(pe) + (1 | animal)", data, relations=relations).fit()


@pytest.mark.parametrize("kind", ["pedigree", "genomic", "single step"])
def test_the_posterior_matches_quadrature(kind):
    data, relations = population(80)
    priors = {"beta": hb.Normal(0, 1e3), "sd_animal": hb.HalfNormal(1), "sigma": hb.HalfNormal(1)}
    model = hb.MixedModel("y ~ x + (1 | animal)", data, relations={"animal": relations[kind]}, priors=priors)
    oracle = oracle_of(model.fit(), build(kind, "animal")[1])
    grid = np.array([(a, s) for a in np.linspace(0.25, 1.9, 16) for s in np.linspace(0.55, 1.4, 16)])
    answers = [oracle.solve({"animal": a * a}, s) for a, s in grid]
    mass = special.softmax([answer["loglik"] for answer in answers] - (grid**2).sum(axis=1) / 2)
    u = np.array([answer["random"]["animal"] for answer in answers])
    sd = np.sqrt(mass @ ([answer["pev"]["animal"] for answer in answers] + (u - mass @ u) ** 2))
    post = model.sample(rng=1)
    assert_means(post, {"sd_animal": mass @ grid[:, :1], "sigma": mass @ grid[:, 1], "u_animal": (mass @ u)[:, None]})
    h2 = post.heritability().loc["animal"]
    assert abs(h2["mean"] - mass @ (grid[:, 0] ** 2 / (grid**2).sum(axis=1))) < 4.5 * h2.mcse
    assert_allclose(post.breeding_values().se[post.labels("u_animal")[0]], sd, rtol=0.07)
    thinned = model.sample(rng=1, latent_memory=8 * 80 * 1000)
    assert thinned["u_animal"].nbytes <= 8 * 80 * 1000
    assert_allclose(thinned.predict(data), post.predict(), atol=1e-10)
    assert_allclose(thinned.sd("u_animal").ravel(), sd, rtol=0.15)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", ["gaussian", "binomial"])
@pytest.mark.parametrize(
    ("kind", "name"), [("pedigree", "maternal"), ("genomic", "animal"), ("few markers", "maternal")]
)
def test_the_samplers_are_calibrated(kind, name, family):
    data = population(40)[0]
    model, dense = build(kind, name, n=40)
    fit = model.fit()
    oracle, sizes = oracle_of(fit, dense), {group: len(G) for group, G in fit.cov.items()}
    priors = {"beta": hb.Normal(0, 0.5)} | {f"sd_{group}": hb.HalfNormal(0.8) for group in sizes}
    priors |= {"sigma": hb.Gamma(10, 10)} if family == "gaussian" else {}

    def replicate(generator):
        truth, cov = {"beta": generator.normal(0, 0.5, 2)}, {}
        for group, k in sizes.items():
            sd = truth[f"sd_{group}"] = np.abs(generator.normal(0, 0.8, k))
            cov[group] = sd * np.where(np.eye(k), 1, generator.uniform(-1, 1)) * sd[:, None]
        u, eta = oracle.effects(cov, generator)
        eta += oracle.X @ truth["beta"]
        if family == "gaussian":
            truth["sigma"] = generator.gamma(10, 0.1)
            y = generator.normal(eta, truth["sigma"])
        else:
            y = generator.random(len(eta)) < special.expit(eta)
        relations = dict.fromkeys(MODELS[name][1], population(40)[1][kind])
        model = hb.MixedModel(formula, data.assign(y=y), family=family, relations=relations, priors=priors)
        post = model.sample(250, chains=1, warmup=100, rng=generator)
        draws = {key: post[key] for key in truth} | {"u": post["u_animal"][:, :, ::13]}
        draws["fit"] = post.overall_effects() @ y
        return truth | {"u": u["animal"].reshape(40, -1)[::13], "fit": eta @ y}, draws

    formula = model.formula
    assert_calibrated(replicate, replicates=150)
