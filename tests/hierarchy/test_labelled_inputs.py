"""Series and DataFrames in a hierarchy are joined by label or refused."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import hbcore as hb
from tests.catalogue import as_stored

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(RNG.uniform(0.5, 2, (6, 3)), index=list("uvwxyz"), columns=list("xys"))
TABLE = TABLE.assign(g=[0, 1, 2, 0, 1, 2], k=[1, 0, 0, 1, 1, 0])
ORDER = [3, 0, 5, 1, 4, 2]
B = np.array([0.3, -1.0, 0.8])


def same(x):
    return x


def shuffled(x):
    return x.iloc[ORDER]


def relabelled(x):
    return x.set_axis(list("abcxyz"))


STATEMENTS = {  # `move` is applied to one input
    "data": lambda b, t, move: (hb.Normal(b[0] * t.x, 1), move(t.y)),
    "two terms": lambda b, t, move: (hb.Normal(b[0] * t.x + b[1] * move(t.s), 1), t.y.to_numpy()),
    "series first": lambda b, t, move: (hb.Normal(np.logaddexp(t.x, b[1] * move(t.s)), 1), t.y),
    "parameter": lambda b, t, move: (hb.Normal(b[0], move(t.s)), t.y),
    "two parameters": lambda b, t, move: (hb.Normal(b[0] * t.x, move(t.s)), t.y.to_numpy()),
    "trials": lambda b, t, move: (hb.Binomial(move(t.g + t.k), hb.logistic(b[0])), t.g),
    "from_mean": lambda b, t, move: (hb.NegativeBinomial.from_mean(move(t.x), hb.exp(b[0])), t.g),
    "groups": lambda b, t, move: (hb.Normal(b[move(t.g)], 1), t.y),
    "two keys": lambda b, t, move: (hb.Normal((b[:, None] * b[:2])[t.g, move(t.k)], 1), t.y),
    "mask": lambda b, t, move: (hb.Normal((b[0] * t.x)[move(t.k == 1)], 1), t.y[t.k == 1]),
    "where": lambda b, t, move: (hb.Normal(hb.where(move(t.k == 1), b[0] * t.x, 0), 1), t.y),
    "design": lambda b, t, move: (hb.Normal(hb.constant(move(t[["x", "s", "g"]])) @ b, 1), t.y),
    "inner axis": lambda b, t, move: (hb.Normal((b[0] * t.x) @ hb.constant(move(t.s)), 1), 0.5),
    "stack": lambda b, t, move: (hb.Normal(hb.stack([b[0] * t.x, move(t.s)], 1).sum(axis=1), 1), t.y),
    "new axis": lambda b, t, move: (hb.Normal((hb.constant(move(t.x))[..., None] * b).T.mean(0), 1), t.y),
    "reshape": lambda b, t, move: (hb.Normal(-abs(b[0] * move(t.x)).reshape(-1, 1), 1), t[["y"]]),
    "vectors": lambda b, t, move: (hb.MultivariateNormal(move(t[["x", "y"]]), np.eye(2)), 2 * t[["x", "y"]]),
    "likelihood": lambda b, t, move: (hb.Likelihood(-((b[0] * t.x - move(t.y)) ** 2)), t.y),
}


def model(name, move):
    h = hb.Hierarchy()
    dist, data = STATEMENTS[name](h.add("b", hb.Normal(), size=3), TABLE, move)
    h.observe("y", dist, data)
    return h


@pytest.mark.parametrize("name", [name for name in STATEMENTS if name != "two parameters"])
def test_the_order_of_one_input_does_not_matter(name):
    h, expected = model(name, shuffled), model(name, same).log_joint(b=B)
    for each in (h, as_stored(h), pickle.loads(pickle.dumps(h))):
        assert each.log_joint(b=B) == pytest.approx(expected)
    with pytest.raises(ValueError, match=r"the index of .* lacks"):
        model(name, relabelled)


def test_results_follow_the_order_of_the_data():
    h, y = model("data", shuffled), shuffled(TABLE.y)
    post = h.sample(rng=1)
    expected = stats.norm.logpdf(y.to_numpy(), post["b"][..., :1] * TABLE.x[y.index].to_numpy())
    assert_allclose(post.log_likelihood(), expected)


def test_an_array_between_two_orders_is_refused():
    with pytest.raises(ValueError, match="could go with either"):
        model("two parameters", shuffled)


def test_a_node_keeps_the_labels_that_it_first_meets():
    h = hb.Hierarchy()
    u = h.add("u", hb.Normal(), size=6)
    h.define("steps", u[1:] - u[:-1])
    h.observe("x", hb.Normal(u, 1), TABLE.x)
    h.observe("y", hb.Normal(u, 1), shuffled(TABLE.y))
    h.define("later_steps", u[1:] - u[:-1] + u[::-1][1:])
    s = TABLE.s.to_numpy()
    expected = stats.norm.logpdf([s, TABLE.x - s, TABLE.y - s]).sum()
    for each in (h, as_stored(h), pickle.loads(pickle.dumps(h))):
        assert each.log_joint(u=s) == each.log_joint(u=shuffled(TABLE.s)) == pytest.approx(expected)
        found = each.given(u=shuffled(TABLE.s)).prior_predictive(1, rng=1)
        assert_allclose([found["steps"][0], found["later_steps"][0]], [np.diff(s), np.diff(s) + s[-2::-1]])


def test_columns_and_covariances_are_joined_too():
    y, h = TABLE[["x", "y", "s"]], hb.Hierarchy()
    cov = y.cov() + np.eye(3)
    h.observe("y", hb.MultivariateNormal(y.mean()[["s", "x", "y"]], cov.loc[["y", "s", "x"], ["y", "s", "x"]]), y)
    assert h.log_joint() == pytest.approx(stats.multivariate_normal.logpdf(y, y.mean(), cov).sum())


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(6),
        pd.CategoricalIndex(list("uvwxyz")),
        pd.interval_range(0, 6),
        pd.period_range("2020-01", periods=6, freq="M"),
        pd.date_range("2020-01", periods=6, tz="Europe/Berlin"),
        pd.Index(pd.date_range("2020-01", periods=6).date),
        pd.MultiIndex.from_product([["a", "b"], [1, 2, 3]]),
    ],
)
def test_labels_of_any_type_are_saved(index):
    x, h = TABLE.x.set_axis(index), hb.Hierarchy()
    h.add("u", hb.Normal(x, 1))
    assert as_stored(h).log_joint(u=shuffled(x)) == pytest.approx(6 * stats.norm.logpdf(0))


def test_codes_that_could_be_labels_or_positions_are_refused():
    h = hb.Hierarchy()
    effects = h.add("effects", hb.Normal(pd.Series([0.1, 0.2, 0.3], [2, 0, 1]), 1))
    with pytest.raises(ValueError, match="positions or labels of effects"):
        effects[TABLE.g]
    assert effects[TABLE.g.to_numpy()].shape == (6,)


def test_axes_follow_the_rules_of_indexing():
    h, rng = hb.Hierarchy(), np.random.default_rng(0)
    x = h.add("x", hb.Normal(), size=(3, 4, 5))
    for axis in range(3):
        x * hb.constant(pd.Series(1.0, [f"row {i}" for i in range(3 + axis)])).reshape(-1, *[1] * (2 - axis))
    choices = [slice(None), slice(1, None), 0, None, ..., pd.Series([0, 1, 2, 0, 1, 2, 0])]
    for _ in range(300):
        picks = rng.integers(len(choices), size=rng.integers(1, 4))
        if (picks == 4).sum() < 2:
            found = x[tuple(choices[k] for k in picks)]
            assert tuple(1 if axis.labels is None else len(axis.labels) for axis in found.axes) == found.shape
