"""Passes that are cut into parts for threads: against SciPy, and the same for any number of threads."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import hbcore as hb
from hbcore import _runtime
from hbcore._native.linalg.normal_matrix import lower_triangle
from hbcore._native.linalg.pcg import Pcg
from hbcore._native.mme.rows import Rows


@pytest.fixture
def use_cores(monkeypatch):
    def use(count):
        monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
        monkeypatch.setattr(_runtime, "available_cores", lambda: count)
        _runtime.WORKERS.add(0)

    yield use
    monkeypatch.undo()
    _runtime.WORKERS.add(0)


def crossed_system(generator, n, counts, width):
    """Z'Z + I for factors with one effect a level, and a last one with `width`."""
    blocks = []
    for count, k in zip(counts, [1] * (len(counts) - 1) + [width], strict=True):
        columns = generator.integers(count, size=(n, 1)) * k + np.arange(k)
        blocks.append(sparse.csr_array((generator.normal(1, 1, n * k), columns.ravel(), np.arange(n + 1) * k)))
    design = sparse.hstack(blocks, format="csr")
    identity = sparse.eye_array(design.shape[1], format="csr")
    lower = lower_triangle([(identity, 0, 0, 1.0)], np.arange(design.shape[1]), design, np.ones(n))
    return Pcg(lower), design.T @ design + identity


@pytest.mark.parametrize(("counts", "width"), [((20, 30), 1), ((20, 30), 3), ((9, 20, 30), 1), ((9, 20, 30), 2)])
def test_leaves_are_absorbed_exactly(counts, width):
    system, matrix = crossed_system(generator := np.random.default_rng(0), 400, counts, width)
    dense, size = matrix.toarray(), system.size
    assert system.factor()
    assert system.n_active == sum(counts[:-1])
    sides = generator.normal(size=(size, 8))
    assert_allclose(system.solve(sides, 1e-13), np.linalg.solve(dense, sides), atol=1e-10)
    assert_allclose(system.solve(sides[:, 0], 1e-13), np.linalg.solve(dense, sides[:, 0]), atol=1e-10)
    units = [np.eye(size, 8, -first) for first in range(0, size, 8)]
    exact, rough = (
        np.hstack(list(map(f, units))) for f in (lambda z: system.exact_draws(z, 1e-12), system.approximate_draws)
    )
    assert_allclose(exact @ exact.T, np.linalg.inv(dense), atol=1e-9)
    missed = np.linalg.slogdet(dense @ rough @ rough.T)[1]
    assert sum(system.log_forms(z).sum() for z in units) == pytest.approx(missed, abs=1e-6)


@pytest.mark.parametrize("width", [1, 2])
def test_leaves_in_parts_give_one_solution(width, use_cores):
    system, matrix = crossed_system(generator := np.random.default_rng(1), 900_000 // width, (1000, 2000), width)
    sides, found = generator.normal(size=(system.size, 8)), []
    for cores in 1, 3:
        use_cores(cores)
        assert system.factor()
        found.append(np.column_stack([system.solve(sides, 1e-12), system.solve(sides[:, 0], 1e-12)]))
    assert system.n_parts > 3
    assert_array_equal(*found)
    assert_allclose(matrix @ found[0], sides[:, [*range(8), 0]], atol=1e-7)


def test_cross_products_in_parts(use_cores):
    generator, n = np.random.default_rng(2), 400_000
    first, second = np.minimum(generator.geometric(0.004, n), 900) - 1, generator.integers(700, size=n)
    values = generator.normal(size=(n, 1)) * (
        generator.random((n, 1)) < 0.5
    )  # of a flat factor, absent from half the rows
    use_cores(3)
    gram = Rows([(first, 1000, np.ones((n, 1))), (second, 700, values)], np.ones((n, 1)), 1).cross_products()
    start, columns = gram.patterns[0, 1]
    found = sparse.csr_array((gram.part(0, 1).ravel(), columns, start), (1000, 700))
    expected = sparse.coo_array((values[:, 0], (first, second)), (1000, 700)).toarray()
    assert_allclose(found.toarray(), expected, atol=1e-12)
    assert found.nnz - np.count_nonzero(expected) in (0, 1)


def test_a_fit_is_the_same_on_any_number_of_threads(use_cores):
    generator, n = np.random.default_rng(3), 400_000
    table = {"a": generator.integers(4000, size=n), "b": generator.integers(1500, size=n)}
    table["y"] = (
        generator.normal(size=4000)[table["a"]] + generator.normal(size=1500)[table["b"]] + generator.normal(size=n)
    )
    fits = []
    for cores in 1, 3:
        use_cores(cores)
        fits.append(hb.MixedModel("y ~ (1 | a) + (1 | b)", table, solver="iterative").fit())
    assert fits[0].loglik == fits[1].loglik
    assert_array_equal(fits[0].random["a"], fits[1].random["a"])


@pytest.mark.slow
def test_fits_on_several_threads_share_a_relation_with_leaves():
    generator, n, m = np.random.default_rng(4), 3000, 8000
    links = sparse.csr_array(generator.random((m - 200, 200)) < 0.25) * -0.002
    precision = sparse.block_array([[None, links.T], [links, None]], format="csr") + sparse.eye_array(m, format="csr")
    assert Pcg(sparse.tril(precision, format="csr")).n_parts > 1
    table = {"a": generator.integers(m, size=n) // 8 * 8}
    table["y"] = generator.normal(size=m)[table["a"]] + generator.normal(size=n)
    relations = {"a": hb.Relationship(np.arange(m), precision=precision)}
    estimate = hb.MixedModel("y ~ (1 | a)", table, relations=relations, solver="iterative").fit()._estimate

    def gradients(objective):
        objective.equations.use_probes(64, 1e-3)
        return [objective.evaluate(estimate.point * scale)[1] for scale in (1, 2, 3)]

    alone = gradients(estimate.objective())
    with ThreadPoolExecutor(3) as pool:
        for together in pool.map(gradients, [estimate.objective() for _ in range(3)]):
            assert_array_equal(together, alone)


@pytest.mark.parametrize("slope", ["1", "1 + x"])
def test_wide_supernodes_and_absorbed_levels_in_parts(slope, use_cores):
    """Three blocks of b are tied together by some of a's levels, so that wide supernodes have rows below them."""
    generator, n, k = np.random.default_rng(3), 24_000, 1 + ("x" in slope)
    a, x = generator.integers(800, size=n), generator.normal(size=n)
    b = np.where(generator.random(n) < 0.6, a % 3 * 140 + generator.integers(140, size=n), 420 + a * 7 % 200)
    b = np.where(generator.random(n) < 0.3, generator.integers(420, 620, size=n), b)
    y, found = generator.normal(size=800)[a] + generator.normal(size=620)[b] + generator.normal(size=n), []
    model = hb.MixedModel(f"y ~ 1 + ({slope} || a) + (1 | b)", {"y": y, "x": x, "a": a, "b": b}, solver="direct")
    for cores in 1, 3:
        use_cores(cores)
        fit = model.fit(given={"sd_a": np.ones(k), "sd_b": 1, "sigma": 1})
        found.append(np.r_[[*np.ravel(fit.random_se["a"].T), *np.ravel(fit.random_se["b"])]])
    assert model._engine.form.layout.pattern.widest > 300
    assert_array_equal(*found)
    parts = [*[(a, np.ones(n)), (a, x)][:k], (b, np.ones(n)), (0 * a, np.ones(n))]
    W = sparse.hstack([sparse.csr_array((values, (np.arange(n), codes))) for codes, values in parts])
    C = (W.T @ W).toarray() + np.diag(np.arange(W.shape[1]) < W.shape[1] - 1)
    assert_allclose(found[0], np.sqrt(np.linalg.inv(C).diagonal()[:-1]), rtol=1e-9)
