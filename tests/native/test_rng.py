import numpy as np
import pytest
from scipy import stats

from hbcore._native.base.rng import Stream


@pytest.fixture
def stream():
    return Stream(np.random.default_rng(0))


def test_bits_are_those_of_numpys_sfc64(stream):
    reference = np.random.SFC64()
    reference.state = reference.state | {"state": {"state": np.array(stream.words, dtype=np.uint64)}}
    expected = ((reference.random_raw(100) >> 12) + 0.5) / 2**52
    np.testing.assert_array_equal(stream.uniforms(100), expected)


def test_normals_fill_every_bin_out_to_the_tails(stream):
    edges = np.r_[-np.inf, np.linspace(-4.4, 4.4, 177), np.inf]
    counts, _ = np.histogram(stream.normals(10_000_000), edges)
    assert stats.chisquare(counts, counts.sum() * np.diff(stats.norm.cdf(edges))).pvalue > 1e-4


@pytest.mark.parametrize("shape", [0.05, 0.9, 1, 3.5, 1e6])
def test_gammas_follow_their_distribution(stream, shape):
    assert stats.kstest(stream.gammas(shape, 100_000), stats.gamma(shape).cdf).pvalue > 1e-4
