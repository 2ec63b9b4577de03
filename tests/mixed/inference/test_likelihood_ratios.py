"""The null distribution of `hb.compare`'s test, which is a mixture where a parameter is on its boundary."""

import numpy as np
import pytest
from scipy import stats

import hbcore as hb
from hbcore.mixed.inference.nesting import chi_bar_square_tail


def table(seed=0, levels=40):
    generator, g = np.random.default_rng(seed), np.arange(6 * levels) % levels
    x, z, noise = generator.normal(size=(3, len(g)))
    a, b = generator.normal(size=(2, levels))[:, g]
    y = 0.5 * a + 0.4 * b * x + noise
    data = {"y": y, "x": x, "z": z, "g": g, "h": g // 4, "f": np.where(x > 0, "p", "q"), "noise": noise}
    return data | {"t": np.arange(len(g)) // levels, "count": generator.poisson(np.exp(y / 3 + 1))}


@pytest.mark.parametrize(
    ("small", "large", "weights"),
    [
        ("x + (1 | g)", "x + z + (1 | g)", {1: 1}),
        ("x", "x + (1 | g)", {1: 0.5}),
        ("1", "x + (1 | g)", {1: 0.5, 2: 0.5}),
        ("x + (1 | g)", "x + (x || g)", {1: 0.5}),
        ("x + (1 | g)", "x + (x | g)", {1: 0.5, 2: 0.5}),
        ("x + (1 | g)", "x + (0 + f | g)", {1: 0.5, 2: 0.5}),
        ("x + (x || g)", "x + (x | g)", {1: 1}),
        ("x + (x | g)", "x + (x + z | g)", {2: 0.5, 3: 0.5}),
        ("x", "x + (x || g)", {1: 0.5, 2: 0.25}),
    ],
)
def test_the_mixtures_are_those_of_stram_and_lee(small, large, weights):
    row = hb.compare(*(hb.MixedModel(f"y ~ {terms}", table()).fit() for terms in (small, large))).iloc[1]
    assert row.p == pytest.approx(sum(weight * stats.chi2.sf(row.chi2, df) for df, weight in weights.items()))


def test_a_dispersion_of_zero_is_on_the_boundary():
    fits = [hb.MixedModel("count ~ x", table(), family=name).fit() for name in ("poisson", "negative_binomial")]
    row = hb.compare(*fits).iloc[1]
    assert row.p == pytest.approx(stats.chi2.sf(row.chi2, 1) / 2)


def test_a_variance_that_is_estimated_as_zero_is_no_evidence():
    data = {"y": np.tile([1.0, 2, 4], 6), "g": np.arange(18) // 3}
    assert hb.compare(*(hb.MixedModel(f, data).fit() for f in ("y ~ 1", "y ~ (1 | g)"))).p.iloc[1] == 1


@pytest.mark.parametrize("size", [2, 3, 5])
def test_the_mixture_for_a_whole_covariance_matrix(size):
    """In a balanced design the statistic tends to the squared positive eigenvalues of a symmetric normal matrix."""
    normals = np.random.default_rng(0).normal(size=(20_000, size, size))
    statistics = np.square(np.linalg.eigvalsh((normals + normals.mT) / 2).clip(0)).sum(axis=1)
    df = size * (size + 1) // 2
    assert chi_bar_square_tail(np.quantile(statistics, 0.95), df, df) == pytest.approx(0.05, abs=0.007)


@pytest.mark.parametrize(
    ("small", "options", "large"),
    [("(1 | g)", {}, "(0 + f || g)"), ("(1 | g)", {"ar1": ("t", "g")}, "x + z + (1 | g)")],
)
def test_a_model_with_a_correlation_that_the_larger_lacks_gets_no_test(small, options, large):
    fits = hb.MixedModel(f"y ~ {small}", table(), **options).fit(), hb.MixedModel(f"y ~ {large}", table()).fit()
    assert hb.compare(*fits).p.isna().all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("small", "large"), [("x", "x + (1 | g)"), ("x + (1 | g)", "x + (x | g)"), ("x", "x + (x | g)")]
)
def test_the_size_of_a_test_of_variances(small, large):
    fits = [hb.MixedModel(f"y ~ {each}", table(levels=200)).fit() for each in (small, large)]
    p = [hb.compare(*(fit.refit(y) for fit in fits)).p.iloc[1] for y in fits[0].simulate(1000, rng=1)]
    print(f"\n{small} in {large}: {np.mean(np.less(p, 0.1))}")
    assert np.mean(np.less(p, 0.1)) == pytest.approx(0.1, abs=0.03)
