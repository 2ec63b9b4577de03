import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import hbcore as hb
from hbcore.mixed.equations import whitening


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("fixed", ["year + factor(herd)", "0 + factor(herd) + year", "year + region + factor(herd)"])
@pytest.mark.filterwarnings("ignore:Dropped as collinear")
def test_sparse_indicators_give_the_fit_of_dense_ones(monkeypatch, fixed, weights):
    rng, n = np.random.default_rng(1), 900
    herd, sire = rng.integers(120, size=n), rng.integers(30, size=n)
    table = pd.DataFrame({"herd": herd, "region": herd % 7 == 0, "sire": sire, "w": rng.gamma(2, 1, n)})
    table = table.assign(year=rng.normal(2020, 2, n), y=np.sin(herd) + np.cos(sire) + rng.normal(size=n))
    formula = f"y ~ {fixed} + (1 | sire)"
    dense = hb.MixedModel(formula, table, weights=weights)
    monkeypatch.setattr(whitening, "_SPARSE_WORK", 0)
    assert not isinstance(whitening._centre(dense._form.design.X, None, False)[0], np.ndarray)
    want, got = dense.fit(), hb.MixedModel(formula, table, weights=weights).fit()
    assert got.dropped == want.dropped
    assert len(got.dropped) == ("region" in fixed)
    assert got.loglik == pytest.approx(want.loglik, abs=1e-6)
    assert_allclose([got.fixed, got.se], [want.fixed, want.se], rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize(("departure", "n_dropped"), [(0, 13), (1e-5, 12)])
def test_sparse_columns_are_dropped_only_if_earlier_ones_span_them(monkeypatch, departure, n_dropped):
    rng = np.random.default_rng(1)
    herd = np.arange(2000) % 200
    regions = np.eye(10)[herd // 20]
    nearly = regions[:, 3] * (1 + departure * rng.normal(size=2000))
    X = np.column_stack([np.ones(2000), regions, np.zeros(2000), nearly, np.eye(200)[herd]])
    want = whitening.whiten(X, None, True)
    monkeypatch.setattr(whitening, "_SPARSE_WORK", 0)
    if not departure:
        monkeypatch.delattr(np.linalg, "qr")
    got = whitening.whiten(X, None, True)
    assert np.array_equal(got.kept, want.kept)
    assert np.count_nonzero(~got.kept) == n_dropped
    assert_allclose(got.columns.T @ got.columns / 2000, np.eye(got.kept.sum()), atol=1e-8)
    assert_allclose(X[:, got.kept] @ got.to_user, got.columns, atol=1e-8)
