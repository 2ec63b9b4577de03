"""What makes a compiled density quick, against plain NumPy: padded loops, runs in matrices, and collected sums."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

from hbcore._native.hierarchy.vector_math import Code
from hbcore.hierarchy import calculus, ops, sums
from hbcore.hierarchy.matrix import Matrix
from hbcore.hierarchy.tape import Function

RNG = np.random.default_rng(1)
INDICES = {
    "repeated": np.repeat(np.arange(5), 70),
    "tiled": np.tile(np.arange(17), 9),
    "corners": np.r_[np.arange(20), [19] * 30, 19:40, 3, 1, 4, [0] * 16, 0:16],
    "scattered": RNG.integers(0, 30, 203),
    "short": np.array([2, 0, 2]),
}


@pytest.mark.parametrize("index", INDICES.values(), ids=INDICES)
def test_an_index_with_weights_and_its_transpose(index):
    n, m = len(index), index.max() + 1
    for weights in None, RNG.normal(size=n):
        matrix, dense = Matrix((n, m), None, index, weights), np.zeros((n, m))
        dense[np.arange(n), index] = matrix.values
        x, y, at = ops.variable(m), ops.variable(n), RNG.normal(size=m + n)
        found = Function([x, y], [ops.linear(matrix, x), ops.linear(matrix.transposed, y)])(at[None])[0]
        assert_allclose(found, np.r_[dense @ at[:m], at[m:] @ dense], atol=1e-12)


@pytest.mark.parametrize("size", [2, 7, 8, 9, 23, 41])
def test_what_lies_beyond_an_array_has_no_effect(size):
    x, after, at, dense = ops.variable(size), ops.variable(8), RNG.normal(size=size), RNG.normal(size=(3, size))
    matrix = Matrix(dense.shape, *np.divmod(np.arange(dense.size), size), dense.ravel())
    results = [ops.total(ops.exp(x) * x), ops.linear(matrix, x), ops.linear(matrix.transposed, ops.linear(matrix, x))]
    found = Function([x, after], results)(np.r_[at, [np.nan, np.inf] * 4][None])[0]
    assert_allclose(found, np.r_[np.exp(at) @ at, dense @ at, dense @ at @ dense])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("odd", [[1.0], [0.0], [np.inf], [np.nan], [-1.0] * 16, [1e-200] * 16, [1e200] * 16])
def test_the_sum_of_many_logarithms(odd):
    at, x = np.r_[odd, RNG.gamma(2, size=45 - len(odd))], ops.variable(45)
    for form in sums.total([ops.log(x)]):
        assert_allclose(Function([x], [form])(at[None])[0], np.log(at).sum(), rtol=1e-13)


def test_a_collected_sum_and_its_gradient():
    x, y, index = ops.variable(40), RNG.integers(0, 2, 80).astype(float), RNG.integers(0, 40, 80)
    p, q = (ops.unary(Code.LOGISTIC, ops.gather(x, index) + ops.constant(y)) for _ in range(2))
    either = ops.log_sum_exp(ops.concatenate([x, -(x**2)]), 2, 40)
    terms = [ops.constant(y) * ops.log(p) + ops.constant(1 - y) * ops.log1m(q), 3.0 - 2.0 * either]
    same = sums.merged(terms)
    plain, quick = sums.total([same[term] for term in terms])
    assert [op.code for op in ops.walk([plain], lambda op: True)].count(Code.SOFTPLUS) == 1
    at = np.r_[800, -800, RNG.normal(0, 3, 38)]
    eta = at[index] + y
    value = (y * eta - np.logaddexp(0, eta)).sum() + (3 - 2 * np.logaddexp(at, -(at**2))).sum()
    share = special.expit(at + at**2)
    slope = np.bincount(index, y - special.expit(eta), 40) - 2 * (share - 2 * at * (1 - share))
    found = Function([x], [plain, quick, calculus.gradients(plain, {x})[x]])(at[None])[0]
    assert_allclose(found, np.r_[value, value, slope], atol=1e-12)


def test_logarithms_that_cancel_still_rule_out_a_sign():
    x = ops.variable(1)
    log = ops.log(x)
    assert_allclose(Function([x], [sums.total([log + x, -log])[1]])(np.array([[2.0], [-2.0]]))[:, 0], [2, np.nan])
