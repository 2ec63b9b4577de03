"""A Gaussian model of any terms updates its cross-products, and gives the posterior of all the rows."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg

import hbcore as hb
from hbcore.mcmc import run_chains
from hbcore.mixed.form.sums import blocks_of
from tests.catalogue import as_stored
from tests.mixed.test_update import SHORT, assert_same_posterior, slow_after
from tests.oracles.calibration import assert_means

pytestmark = pytest.mark.filterwarnings("ignore::hbcore.ConvergenceWarning", "ignore:Dropped as collinear")
N, FIRST, ANIMALS = 1500, 1000, 60
RNG = np.random.default_rng(3)
NAMES = np.array([f"a{k}" for k in RNG.permutation(ANIMALS)], object)
PARENTS = np.array([[-1, -1] if k < 8 else RNG.choice(k // 2, 2, replace=True) * 2 + [0, 1] for k in range(ANIMALS)])


def growing(first, last):
    """Codes of which the first rows have only some."""
    return (RNG.random(N) * np.interp(np.arange(N), [FIRST, N - 50], [first, last])).astype(int)


def make_table():
    animal, herd = growing(40, ANIMALS), RNG.permutation(260)[growing(220, 260)]
    data = pd.DataFrame({"x": RNG.normal(size=N), "v": RNG.random(N), "se": RNG.uniform(0.5, 2, N), "herd": herd})
    data["animal"], data["dam"] = NAMES[animal], np.append(NAMES, None)[PARENTS[animal, 1]]
    data["mother"], data["coded"] = data.dam, data.dam.fillna("0")
    data["g"], data["h"] = (RNG.permutation(12)[growing(8, 12)] for _ in range(2))
    data["other"], data["f"] = NAMES[growing(30, 50)], np.array(list("cab"))[growing(2, 3)]
    data["item"], data["time"] = RNG.choice(list("pqrs"), N), 20 - growing(10, 16)
    data["season"], data["size"] = (herd + RNG.integers(3, size=N)) % 230, np.sin(herd)
    effects = RNG.normal(size=(4, 260))
    data["y"] = data.x + np.sin(5 * data.v) + RNG.normal(size=N) * data.se + effects[0, animal] + effects[1, data.g]
    data["y"] += effects[2, data.time] + 0.5 * effects[3, herd]
    return data.assign(x=data.x.mask(data.index % 97 == 5)).set_axis(RNG.permutation(N))


def pedigree(count, **options):
    """Of the eldest animals, listed in no order."""
    order = np.random.default_rng(count).permutation(count)
    return hb.Pedigree(NAMES[order], *np.append(NAMES, None)[PARENTS[order]].T, **options)


def tabular():
    A = np.eye(ANIMALS)
    for k, (sire, dam) in list(enumerate(PARENTS))[8:]:
        A[k, :k] = A[:k, k] = (A[sire, :k] + A[dam, :k]) / 2
        A[k, k] = 1 + A[sire, dam] / 2
    return A


def grouped(count):
    parents = np.where(PARENTS < 0, np.where(np.arange(ANIMALS)[:, None] < 4, "old", "new"), NAMES[PARENTS])
    return hb.Pedigree(NAMES[:count], *parents[:count].T, groups=["old", "new"])


DATA, CALLS = make_table(), RNG.integers(3, size=(ANIMALS, 80))


def genomic(count):
    return hb.GenomicRelationship(CALLS[:count], NAMES[:count])


def dense(count):
    return pd.DataFrame(3 * tabular()[:count, :count] + 1, NAMES[:count], NAMES[:count])


BOTH, CHAIN = ("animal", "dam"), [(k, k + 1) for k in range(11)]
MODELS = {  # a relation that is a function is of the animals born so far
    "pedigree": ("y ~ x + f + (1 | animal) + (1 | g)", {"animal": pedigree}, {}),
    "sparse": ("y ~ x + f + size + factor(herd) + (1 | animal)", {"animal": pedigree}, {"weights": "se"}),
    "smooths": ("y ~ s(v, k=6) + te(x, se, k=3) + (1 | g)", {}, {}),
    "dense": ("y ~ x + (1 | animal) + (x | g)", {"animal": dense}, {"known_se": "se"}),
    "maternal": ("y ~ x + (1 | animal) + (1 | dam) + (1 | mother)", {BOTH: pedigree}, {}),
    "unknown dams": ("y ~ x + (1 | animal) + (1 | coded)", {("animal", "coded"): pedigree}, {}),
    "parent groups": ("y ~ x + (1 | animal)", {"animal": grouped}, {}),
    "dense slopes": ("y ~ x + (x | animal) + s(v, k=5)", {"animal": genomic}, {}),
    "dense maternal": ("y ~ x + (1 | animal) + (1 | dam)", {BOTH: dense}, {}),
    "two dense": ("y ~ x + (1 | animal) + (1 | other)", {"animal": genomic, "other": dense}, {}),
    "markers": ("y ~ x + (1 | animal)", {"animal": hb.BayesC(genomic(ANIMALS))}, {}),
    "by": ("y ~ item + s(v, by=item, k=5)", {}, {"weights": "se"}),
    "members": ("y ~ x + (x | mm(g, h)) + (1 | time)", {}, {}),
    "related members": ("y ~ x + (1 | mm(animal, other))", {"mm(animal, other)": pedigree}, {}),
    "walk": ("y ~ x + rw2(time) + (1 | g)", {}, {"known_se": "se"}),
    "series": ("y ~ x + ar1(time, item)", {}, {}),
    "map": ("y ~ x + bym2(g)", {"g": CHAIN}, {}),
    "kriging": ("y ~ x + matern(g, time, nu=0.5)", {}, {}),
    "factors": ("y ~ x + fa(0 + item | g, d=1)", {}, {}),
    "tails": ("y ~ x + (1 | animal) + (1 | g)", {"animal": pedigree}, {"effects": {"animal": "student_t", "g": "nig"}}),
    "crossed sparse": ("y ~ 0 + f + factor(herd) + factor(season) + s(v, k=5)", {}, {}),
    "sparse made dense": ("y ~ x + factor(herd)", {}, {"priors": {"beta": hb.Normal(0, 3)}}),
    "iterative": ("y ~ x + (1 | animal) + (1 | g)", {"animal": pedigree}, {"solver": "iterative"}),
    "held": ("y ~ x + f + (1 | animal)", {"animal": pedigree}, {}),
}
GIVEN = {"held": {"beta": {"x": 0.9, "Intercept": 0.2}}}


def relations_at(relations, end):
    count = 40 if end == FIRST else min(42 + (end - FIRST) * 20 // 450, ANIMALS)
    return {key: own(count) if callable(own) else own for key, own in relations.items()} or None


def in_steps(name, n_steps, draws=5, given=None, **more):
    """Each step is saved and loaded."""
    formula, relations, options = MODELS[name]
    model = hb.MixedModel(formula, DATA[:FIRST], relations=relations_at(relations, FIRST), **options | more)
    first = post = model.sample(5, warmup=5 if draws == 5 else 100, given=given or GIVEN.get(name), **SHORT)
    for step, rows in enumerate(np.array_split(np.arange(FIRST, N), n_steps)):
        later = {"relations": relations_at(relations, rows[-1] + 1), "warmup": 5 if draws == 5 else None}
        post = as_stored(post) if step % 3 != 1 else post
        post = post.update(DATA.iloc[rows], draws if rows[-1] == N - 1 else 5, rng=step, **later, **new_rows(options))
        assert post._source.pieces
    return first, post


def products(source):
    """[Z X y]' W [Z X y] by ids and in the user's units, from the equations that the chains use."""
    form, standard = source.engine.form, source.engine.response.standard
    gram, maps = form.gram, []
    offsets = np.cumsum([0, *(m * k for m, k in gram.shapes)])
    C = np.zeros((offsets[-1] + 1,) * 2)
    for (f, g), block in blocks_of(gram).items():
        for left, right, values in zip(block.left, block.right, block.values, strict=True):
            (height, width), i, j = values.shape, offsets[f], offsets[g]
            place = np.s_[i + left * height : i + (left + 1) * height, j + right * width : j + (right + 1) * width]
            C[place], C.T[place] = values, values
    fixed = slice(offsets[-2], offsets[-1])
    C[fixed, fixed] = gram.part(gram.n_factors, gram.n_factors)[0]
    C[-1, :-1] = C[:-1, -1] = standard.right_side
    C[-1, -1] = standard.total_squares
    for group in form.by_size:
        levels = np.eye(group.factor.n_levels) if group.loadings is None else group.loadings
        maps.append(np.kron(np.linalg.pinv(levels), linalg.inv(group.to_user)))
    X = linalg.inv(form.fixed.to_user)
    maps += [np.eye(sum(own.n_levels for own in form.flat))]
    to_standard = linalg.block_diag(*maps, np.block([[X, standard.origin[:, None]], [0 * X[0], standard.scale]]))
    return form.mean_weight * to_standard.T @ C @ to_standard


@pytest.mark.parametrize("name", slow_after(4, MODELS))
def test_the_equations_are_those_of_the_rows(name):
    first, post = in_steps(name, 3)
    source, formula = post._source, MODELS[name][0]
    expected = products(source.whole)
    assert_allclose(products(source), expected, rtol=1e-8, atol=1e-9 * np.abs(expected).max())
    for own, whole in zip(source.engine.form.gram.relations, source.whole.engine.form.gram.relations, strict=True):
        if isinstance(whole, tuple):
            assert_allclose(own[0].data, whole[0].data)
    assert len(source.model._statement.data.y) < (900 if "herd" in formula else 400)  # the witnesses and the last rows
    assert (post.priors, post.n_obs) == (first.priors, DATA.x.count() if " x" in formula or "(x" in formula else N)
    assert_allclose(post.predict(DATA), post.predict(), atol=1e-6)
    pd.testing.assert_index_equal(post._form.design.index, DATA.index)
    assert str(post) == str(source.whole.posterior(post._run))
    assert_array_equal(as_stored(post).extend(3)["beta"], post.extend(3)["beta"])
    assert_array_equal(*(run_chains(own, 3, 3, rng=1)["beta"] for own in (pickle.loads(pickle.dumps(source)), source)))


def new_rows(options):
    return {key: options[key] for key in options.keys() & {"weights", "known_se"}}


@pytest.mark.parametrize("name", slow_after(0, [name for name in MODELS if name != "kriging"]))
def test_ten_steps_equal_one_run(name):
    """A basis, a field's scale and the prior of a sparse X are those of the first rows, which a new model lacks."""
    (first, post), (formula, relations, options) = in_steps(name, 10, 1000), MODELS[name]
    whole, new = post._source.whole, {"kind": "observation", "rng": 1, **new_rows(options)}
    assert_allclose(*(own.predict_interval(DATA[:5], **new) for own in (post, whole.posterior(post._run))), atol=1e-7)
    if not any(word in formula for word in ("s(", "rw2", "matern", "herd", " f ")):
        options = options | {"priors": {"_scales": first._model._priors.kept()}}
        whole = type(whole)(hb.MixedModel(formula, DATA, relations=relations_at(relations, N), **options))
    expected = run_chains(whole, 1000, 300, **SHORT).to_frame()
    assert_same_posterior(post.to_frame(), expected, expected.columns[expected.std() > 1e-12])


def indicators(column, levels):
    return (np.asarray(column, object)[:, None] == np.asarray(levels, object)) * 1.0


@pytest.mark.parametrize("name", slow_after(1, ["maternal", "dense", "related members", "sparse", "smooths"]))
def test_ten_steps_give_the_dense_posterior(name):
    data, G = DATA[DATA.x.notna()], np.array([[1, -0.3], [-0.3, 0.5]])
    animals, X, noise, A = indicators(data.animal, NAMES), np.c_[np.ones(len(data)), data.x], 1.2**2, tabular()
    priors, key, given = {"beta": hb.Normal(0, 2)}, "animal", {"sigma": 1.2, "sd_animal": 0.8}
    Z, cov, V = animals, 0.8**2 * A, 4 * X @ X.T
    if name == "maternal":
        dams = indicators(data.dam, NAMES)
        given, V = {"sigma": 1.2, "var_animal": G, "sd_mother": 0.4}, V + 0.4**2 * dams @ dams.T
        Z, cov = np.dstack([animals, dams]).reshape(len(data), -1), np.kron(A, G)
    elif name == "dense":
        given, noise, cov = {"sd_animal": 0.8, "var_g": G}, data.se**2, 0.8**2 * (3 * A + 1)
        V = V + indicators(data.g, data.g) * (X @ G @ X.T)
    elif name == "related members":
        key, Z = "mm(animal, other)", (animals + indicators(data.other, NAMES)) / 2
        given = {"sigma": 1.2, f"sd_{key}": 0.8}
    elif name == "smooths":
        given = {"sigma": 1.2, "sd_g": 0.8, "sd_s(v)": 0.7, "sd_te(x, se)": 0.3, "stiffness_se_te(x, se)": 1.0}
        key, Z, cov = "g", indicators(data.g, range(12)), 0.8**2 * np.eye(12)
    else:  # the priors of its fixed effects are all but flat
        X = np.c_[X, indicators(data.f, list("ab")), indicators(data.herd, data.herd.unique())]
        priors, noise, V = None, 1.2**2 / data.se, 1e4 * X @ X.T
    _, post = in_steps(name, 10, 1000, given, priors=priors)
    if name == "smooths":
        rows = post._form.design.encoder.encode(data)
        bases = [own.basis[own.codes] * given[f"sd_{own.name}"] for own in rows.factors if own.basis is not None]
        V = 4 * rows.X @ rows.X.T + sum(own @ own.T for own in bases)
    gain = linalg.solve(V + Z @ cov @ Z.T + np.diag(noise * np.ones(len(data))), Z @ cov, assume_a="pos").T
    mean, variances = gain @ data.y, (cov - gain @ Z @ cov).diagonal()
    order = pd.Index(post.labels(f"u_{key}")[0]).get_indexer(range(12) if key == "g" else NAMES)
    draws = post[f"u_{key}"][:, :, order].reshape(2, 1000, -1)
    assert_means({"u": draws, "squares": (draws - mean) ** 2}, {"u": mean, "squares": variances})


@pytest.mark.parametrize("change", ["groups", "knots", "slopes", "identified"])
def test_the_rows_are_summed_anew_if_their_columns_change(change):
    formula, first, later = "y ~ x + (1 | animal)", {}, {}
    data = DATA.assign(when=DATA.time + DATA.g % 4 / 500 * (DATA.time == 15))
    if change == "groups":  # two founders turn out to be of the other group
        parents = np.where(PARENTS < 0, np.where(np.arange(ANIMALS)[:, None] < 6, "old", "new"), NAMES[PARENTS])
        first = {"relations": {"animal": grouped(ANIMALS)}}
        later = {"relations": {"animal": hb.Pedigree(NAMES, *parents.T, groups=["old", "new"])}}
    else:
        formula = {"knots": "y ~ rw2(when)", "slopes": "y ~ factor(herd) * v"}.get(change, "y ~ factor(herd) + size")
        data["size"] += (np.arange(N) > FIRST) * data.v
    post = hb.MixedModel(formula, data[:FIRST], **first).sample(5, warmup=5, **SHORT)
    post = post.update(data[FIRST:-9], warmup=5, **later)
    assert not post._source.pieces
    post = post.update(data[-9:], warmup=5)
    assert bool(post._source.pieces) == (change != "slopes")
    expected = products(post._source.whole)
    assert_allclose(products(post._source), expected, rtol=1e-8, atol=1e-9 * np.abs(expected).max())
    if change != "knots":
        assert post._model.fit("ml").loglik == pytest.approx(hb.MixedModel(formula, data, **later).fit("ml").loglik)


def test_limits_and_errors_count_the_users_rows():
    post = hb.MixedModel("y ~ s(v, k=5)", DATA[:FIRST], known_se="se").sample(5, warmup=5, **SHORT)
    post = post.update(DATA[FIRST:1040].assign(v=1.5), known_se="se", warmup=5)
    with pytest.raises(ValueError, match="60 of 1,060 rows lie beyond"):
        post.update(DATA[1040:1060].assign(v=1.5), known_se="se")
    with pytest.raises(ValueError, match="row 2 has -1"):
        post.update(DATA[-3:], known_se=[1, 1, -1])
