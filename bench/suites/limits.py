"""The three hottest kernels beside this machine's limits, on one core. The ratio is the share of the limit reached."""

import numpy as np
from scipy.linalg import blas, lapack

import hbcore as hb
from bench.case import OURS, Case, Inputs, Job
from bench.problems import REAL
from bench.suites.iterative import animal_model
from hbcore._native.linalg.pcg import Pcg
from hbcore._native.mme.iterative import TOLERANCE
from hbcore._native.mme.solver import Solver
from hbcore._runtime import single_blas_thread

ORDER = 1140  # of InstEval's dense factor
PRODUCTS = 100


def on_one_core(function, unit, amount):
    def run():
        with single_blas_thread():
            function()

    return run, lambda _: {unit: amount / 1e9}


def dense_inverse(_):
    """The LAPACK calls of a fit's step, which take ORDER^3 operations."""
    matrix = np.asfortranarray(np.eye(ORDER) + 0.5)
    return on_one_core(lambda: lapack.dpotri(lapack.dpotrf(matrix, clean=0)[0], overwrite_c=1), "Gflop", ORDER**3)


def dgemm(_):
    left, right = np.ones((ORDER, ORDER // 2), order="F"), np.ones((ORDER // 2, ORDER), order="F")
    out = np.ones((ORDER, ORDER), order="F")
    return on_one_core(lambda: blas.dgemm(1, left, right, 0, out, overwrite_c=1), "Gflop", ORDER**3)


def stream(n_bytes, held):
    """Reads `held` bytes over and over, until `n_bytes` have been read."""
    values, passes = np.ones(int(held) // 8), round(n_bytes / held)
    return on_one_core(lambda: [blas.ddot(values, values) for _ in range(passes)], "GB", passes * held)


def cross_products(data, limit):
    """Each pair of levels is read twice, as an index and the value that it names."""
    form = hb.MixedModel(REAL["insteval"].formula, data)._form
    form.gram.prepare_products()
    n_bytes = PRODUCTS * 2 * 12 * sum(form.gram.n_pairs(f, g) for f in range(3) for g in range(f + 1, 3))
    if limit:
        return stream(n_bytes, 5e5)
    solver, vectors = Solver(form.layout, [np.eye(1)] * 3), np.ones((PRODUCTS, form.gram.size))
    return on_one_core(lambda: solver.multiply(vectors), "GB", n_bytes)


def gradients(_, limit, n_animals=1_000_000):
    """A step passes twice over the active rows: 20 bytes an entry, and 68 a row."""
    y, X, Z, G_inv, _ = animal_model(n_animals)
    lower = hb.henderson(y, X, Z, G_inv=G_inv, R=1)._lower
    system, side = Pcg(lower), np.random.default_rng(1).normal(size=lower.shape[0])
    system.factor()
    system.solve(side, TOLERANCE)
    n_bytes = 2.0 * system.most_steps * (20 * int(lower.indptr[system.n_active]) + 68 * system.n_active)
    if limit:
        return stream(n_bytes, n_bytes / (2 * system.most_steps))
    return on_one_core(lambda: system.solve(side, TOLERANCE), "GB", n_bytes)


def beside_stream(prepare):
    return [Job(name, prepare, arguments={"limit": name != OURS}, warm_up=False) for name in (OURS, "stream")]


CASES = [
    Case("dense-inverse", Inputs(), [Job(OURS, dense_inverse), Job("dgemm", dgemm)]),
    Case("cross-products", Inputs(REAL["insteval"].data), beside_stream(cross_products)),
    Case("gradients", Inputs(), beside_stream(gradients)),
]
