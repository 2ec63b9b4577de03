"""Many rows and few take different routes to the same predictions."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import hbcore as hb
from hbcore._native.mme.predictor import add_effects

PEDIGREE = hb.Pedigree(range(1, 41), [0] * 4 + [1, 2] * 18, [0] * 4 + [3, 3, 4] * 12)


def table(n, n_levels, seed):
    rng = np.random.default_rng(seed)
    a, b, c, x = *(1 + rng.integers(m, size=n) for m in n_levels), rng.normal(3, 1, n)
    y = np.sin(a) + np.cos(b) * x + np.sin(3 * c) + rng.normal(size=(2, n))
    return pd.DataFrame(
        {"y": y[0], "other": y[1], "count": rng.poisson(np.exp(y[0] / 4)), "a": a, "b": b, "c": c, "x": x}
    )


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x + (1 | a) + (x | b) + (1 | c)", {}),
        ("y ~ 0 + (1 | c/b)", {}),
        ("y ~ x + (1 | a) + (x | b)", {"relations": {"a": PEDIGREE}}),
        ("y ~ x + (x | mm(a, b)) + (1 | c)", {}),
        ("y ~ x + (1 | a) + (1 | b)", {"relations": {("a", "b"): PEDIGREE}}),
        ("y ~ x + ar1(a) + (1 | b)", {}),
        ("y ~ x + (1 | a) + (x | b)", {"family": "student_t"}),
        ("count ~ x + (1 | a) + (1 | b)", {"family": "poisson"}),
        ("cbind(y, other) ~ x + (1 | a) + (1 | b)", {}),
    ],
)
def test_intervals_do_not_depend_on_the_other_rows(formula, options):
    fit = hb.MixedModel(formula, table(300, [40, 15, 12], 1), **options).fit()
    new = table(40, [44, 17, 12], 2)  # with unseen levels, and pairs of levels that never met
    apart = pd.concat(fit.predict_interval(new[start : start + 10]) for start in range(0, 40, 10))
    assert_allclose(fit.predict_interval(new).sort_index(), apart.sort_index(), rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("k", [1, 2, 5])
def test_effects_are_added_from_any_layout(k):
    rng = np.random.default_rng(1)
    codes, Z, wide = rng.integers(-1, 7, 30), rng.normal(size=(k, 30)).T, rng.normal(size=(8, 14, 2 * k))
    for u in wide[:4, :7, :k].copy(), wide[..., :k].copy()[::2, :7], wide[::2, ::2, ::2]:
        total = np.ones((4, 30))
        add_effects(total, u, codes, Z)
        assert_allclose(total, 1 + np.einsum("sik,ik,i->si", u[:, codes], Z, codes >= 0))
    with pytest.raises(ValueError, match="level code"):
        add_effects(total, u, codes + 7, Z)
