"""Each distribution as operations: its log-density, a draw from it, its support, and where its mass lies."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np

from hbcore._native.hierarchy.vector_math import Code
from hbcore.distributions._arrays import student_log_constant
from hbcore.distributions.base import Distribution, Parameter, Shape, finite
from hbcore.hierarchy import ops
from hbcore.hierarchy.ops import Op, exp, lgamma, log, log1m

LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
_ZERO, _ONE = ops.lift(0.0), ops.lift(1.0)


class Flat(Distribution):
    """The improper prior whose density is one on the whole line."""

    def __init__(self) -> None:
        super().__init__()

    def _draw(self, generator: np.random.Generator, shape: Shape) -> NoReturn:
        raise ValueError(
            f"{self!r} is improper, so it has no draws; use a proper distribution such as a wide hb.Normal"
        )


class HalfFlat(Flat):
    """The improper prior whose density is one on the positive half-line."""


class Likelihood(Distribution):
    """A distribution of your own for `observe`: an expression for the log-density of each observation."""

    def __init__(self, log_density: Parameter) -> None:
        super().__init__(log_density=finite("log_density", log_density))

    def _draw(self, generator: np.random.Generator, shape: Shape) -> NoReturn:
        _refuse_to_draw()


def _refuse_to_draw() -> NoReturn:
    raise ValueError("a Likelihood states only the density of the data at hand, so it cannot simulate others")


class Support(Enum):
    REAL = "finite"
    POSITIVE = "positive"
    INTERVAL = "within the distribution's interval"
    SIMPLEX = "positive, with a sum of 1 along the last axis"
    COUNT = "a whole number within the distribution's range"
    COVARIANCE = "symmetric and positive definite"
    CORRELATION = "a correlation matrix"


MATRICES = Support.COVARIANCE, Support.CORRELATION


class Chain(NamedTuple):
    """Markov chains on k states, whose values are shaped (series, length)."""

    log_initial: Op  # (series, k)
    log_moves: Op  # (k, k), or (length, series, k, k) if they differ; from the row's state to the column's
    k: int
    length: int


@dataclass
class Recipe:
    """`centre` and `scale` roughly locate the unconstrained value: x itself, its log, or its logit."""

    density: Op  # the log-density of each distribution in the batch
    draw: Callable[[], Op] | None  # None if improper
    support: Support = Support.REAL
    centre: Op = _ZERO
    scale: Op = _ONE
    lower: Op = _ZERO
    upper: Op | None = None
    inside: Op = _ZERO  # added to the density of a fixed value: minus infinity if it is outside the support
    allows_zero: bool = False
    width: int = 1  # of a vector or matrix
    root: Callable[[Op], tuple[Op, Op]] | None = None  # correlates standard normals, and gives the log-Jacobian
    cov: Op | None = None  # of a normal vector
    sparse: Any = None  # a `fields.Sparse`
    chain: Chain | None = None
    is_ordered: bool = False  # each `width` entries increase
    allows: Callable[[np.ndarray], np.ndarray] | None = None  # which values a family takes
    never_latent: str = ""  # why its values can be observed and simulated, but not sampled

    def guarded(self, checks: Op, count: int) -> "Recipe":
        """`checks` are minus infinity where a parameter is impossible. There the density is zero and a draw is NaN."""
        draw = self.draw

        def checked_draw() -> Op:
            assert draw is not None
            x = draw()
            return x + log1m(-(checks if checks.size in (1, x.size) else ops.total(checks)))

        return replace(self, density=ops.spread(self.density + checks, count), draw=draw and checked_draw)


def normals(size: int) -> Op:
    return Op(Code.DRAW_NORMAL, size)


def log_gammas(shape: Op, size: int) -> Op:
    return Op(Code.DRAW_LOG_GAMMA, size, (shape,))


def betas(a: Op, b: Op, size: int) -> Op:
    return ops.unary(ops.LOGISTIC, log_gammas(a, size) - log_gammas(b, size))


def dirichlets(alpha: Op, size: int, width: int) -> Op:
    return exp(log_softmax(log_gammas(alpha, size), width))


def log_softmax(x: Op, width: int) -> Op:
    return x - ops.gather(ops.log_sum_exp(x, width, 1), np.arange(x.size) // width)


def row_sums(x: Op, size: int, width: int) -> Op:
    return ops.scatter(x, np.arange(size) // width, size // width)


def log_beta(a: Op, b: Op) -> Op:
    return lgamma(a) + lgamma(b) - lgamma(a + b)


def categories(logs: Op, count: int, inner: int) -> Op:
    """From log-weights shaped (outer, count, inner)."""
    return Op(Code.DRAW_CATEGORY, logs.size // count, (logs, ops.log_sum_exp(logs, count, inner)), (count, inner))


def _normal(x: Op, mu: Op, sd: Op) -> Recipe:
    density = -0.5 * sd**-2 * (x - mu) ** 2 - (log(sd) + LOG_SQRT_2PI)
    return Recipe(density, lambda: mu + sd * normals(x.size), centre=mu, scale=sd)


def _student_t(x: Op, df: Op, mu: Op, scale: Op) -> Recipe:
    if df.code == ops.CONSTANT:
        constant = ops.constant(student_log_constant(df.data, 1))
    else:
        constant = lgamma(0.5 * df + 0.5) - lgamma(0.5 * df) - 0.5 * log(math.pi * df)
    density = constant - log(scale) - (0.5 * df + 0.5) * log1m(-(scale**-2 / df) * (x - mu) ** 2)

    def draw() -> Op:
        return mu + scale * normals(x.size) * exp(0.5 * (log(0.5 * df) - log_gammas(0.5 * df, x.size)))

    return Recipe(density, draw, centre=mu, scale=scale)


def _laplace(x: Op, mu: Op, scale: Op) -> Recipe:
    def draw() -> Op:
        return mu + scale * (exp(log_gammas(_ONE, x.size)) - exp(log_gammas(_ONE, x.size)))

    return Recipe(-ops.unary(Code.ABS, x - mu) / scale - log(2.0 * scale), draw, centre=mu, scale=scale)


def _half(whole: Recipe) -> Recipe:
    draw = whole.draw
    assert draw is not None
    density = whole.density + math.log(2)
    return Recipe(density, lambda: ops.unary(Code.ABS, draw()), Support.POSITIVE, log(whole.scale), allows_zero=True)


def _log_normal(x: Op, mu: Op, sd: Op) -> Recipe:
    density = _normal(log(x), mu, sd).density - log(x)
    return Recipe(density, lambda: exp(mu + sd * normals(x.size)), Support.POSITIVE, mu, sd)


def _log_scale(*shapes: Op) -> Op:
    """Roughly the sd of a sum of log-gamma variables. It matters only where a shape is random, and makes a funnel."""
    return ops.add_all(shape**-1 for shape in shapes) ** 0.5 if any(shape.variables for shape in shapes) else _ONE


def _gamma(x: Op, shape: Op, rate: Op) -> Recipe:
    density = (shape - 1.0) * log(x) - rate * x + (shape * log(rate) - lgamma(shape))
    centre, allows_zero = log(shape) - log(rate), shape.number == 1
    return Recipe(
        density,
        lambda: exp(log_gammas(shape, x.size)) / rate,
        Support.POSITIVE,
        centre,
        _log_scale(shape),
        allows_zero=allows_zero,
    )


def _inverse_gamma(x: Op, shape: Op, scale: Op) -> Recipe:
    density = (shape * log(scale) - lgamma(shape)) - (shape + 1.0) * log(x) - scale / x
    return Recipe(
        density,
        lambda: scale * exp(-log_gammas(shape, x.size)),
        Support.POSITIVE,
        log(scale) - log(shape),
        _log_scale(shape),
    )


def _gig(x: Op, lam: Op, chi: Op, psi: Op) -> Recipe:
    density = (lam - 1.0) * log(x) - 0.5 * chi / x - 0.5 * psi * x - ops.gig_mass(lam, chi, psi)
    return Recipe(density, lambda: Op(Code.DRAW_GIG, x.size, (lam, chi, psi)), Support.POSITIVE)


def _gh(x: Op, lam: Op, chi: Op, psi: Op, mu: Op, beta: Op) -> Recipe:
    mixed = ops.gig_mass(lam - 0.5, chi + (x - mu) ** 2, psi + beta**2)
    is_nig = lam.number == -0.5  # whose Bessel function is elementary
    mass = LOG_SQRT_2PI - 0.5 * log(chi) - (chi * psi) ** 0.5 if is_nig else ops.gig_mass(lam, chi, psi)
    density = mixed + beta * (x - mu) - (mass + LOG_SQRT_2PI)

    def draw() -> Op:
        w = Op(Code.DRAW_GIG, x.size, (lam, chi, psi))
        return mu + beta * w + w**0.5 * normals(x.size)

    return Recipe(density, draw, centre=mu)


def _beta(x: Op, a: Op, b: Op) -> Recipe:
    density = (a - 1.0) * log(x) + (b - 1.0) * log1m(x) - log_beta(a, b)
    return Recipe(density, lambda: betas(a, b, x.size), Support.INTERVAL, log(a) - log(b), _log_scale(a, b), upper=_ONE)


def _uniform(x: Op, lower: Op, upper: Op) -> Recipe:
    def draw() -> Op:
        return lower + (upper - lower) * Op(Code.DRAW_UNIFORM, x.size)

    inside = log1m(ops.less(x, lower)) + log1m(ops.less(upper, x))
    return Recipe(
        -log(upper - lower), draw, Support.INTERVAL, lower=lower, upper=upper, inside=inside, allows_zero=True
    )


def _binomial(x: Op, n: Op, p: Op) -> Recipe:
    if n.number == 1:
        density = x * log(p) + (n - x) * log1m(p)
    else:
        failures = ops.unary(Code.ABS, n - x)  # keeps the rest finite where the guard applies
        choices = lgamma(n + 1.0) - lgamma(x + 1.0) - lgamma(failures + 1.0) + ops.guard(n - x)
        density = x * log(p) + failures * log1m(p) + choices
    return Recipe(density, lambda: Op(Code.DRAW_BINOMIAL, x.size, (n, p)), Support.COUNT, upper=n)


def _poisson(x: Op, rate: Op) -> Recipe:
    return Recipe(x * log(rate) - rate - lgamma(x + 1.0), lambda: Op(Code.DRAW_POISSON, x.size, (rate,)), Support.COUNT)


def _negative_binomial(x: Op, n: Op, p: Op) -> Recipe:
    density = lgamma(x + n) - lgamma(n) - lgamma(x + 1.0) + n * log(p) + x * log1m(p)

    def draw() -> Op:
        return Op(Code.DRAW_POISSON, x.size, (exp(log_gammas(n, x.size)) * (p**-1 - 1.0),))

    return Recipe(density, draw, Support.COUNT)


def categorical(x: Op, p: Op, places: np.ndarray) -> Recipe:
    """`places` has a row for each entry of x: where its probabilities are in p."""
    count = places.shape[1]
    density = ops.select(log(p), ops.constant(places[:, 0]) + x)
    upper = ops.lift(count - 1.0)
    return Recipe(density, lambda: categories(ops.gather(log(p), places), count, 1), Support.COUNT, upper=upper)


def multinomial(x: Op, n: Op, p: Op, k: int) -> Recipe:
    """`p` has an entry for each of x, and `n` one for each row or one in all."""
    places, total = np.arange(x.size).reshape(-1, k), row_sums(x, x.size, k)
    density = row_sums(x * log(p) - lgamma(x + 1.0), x.size, k) + lgamma(n + 1.0)

    def draw() -> Op:  # each category takes a binomial share of what is left
        left, counts = ops.spread(n, len(places)), []
        for j in range(k - 1):
            rest = row_sums(ops.gather(p, places[:, j:]), places[:, j:].size, k - j)
            share = ops.minimum(ops.gather(p, places[:, j]) / rest, _ONE)
            counts.append(Op(Code.DRAW_BINOMIAL, len(places), (left, share)))
            left -= counts[-1]
        return ops.side_by_side([*counts, left], len(places))

    return Recipe(
        density + ops.guard(-ops.unary(Code.ABS, n - total)),
        draw,
        Support.COUNT,
        width=k,
        never_latent="write its counts as independent Poisson nodes, or as a series of binomial ones",
    )


def dirichlet(x: Op, alpha: Op, width: int) -> Recipe:
    density = row_sums((alpha - 1.0) * log(x) - lgamma(alpha), x.size, width) + lgamma(row_sums(alpha, x.size, width))
    return Recipe(density, lambda: dirichlets(alpha, x.size, width), Support.SIMPLEX, width=width)


def log_diagonal(matrix: Op, k: int) -> Op:
    return ops.total(log(ops.gather(matrix, np.arange(k) * (k + 1))))


def multivariate_normal(x: Op, mean: Op, cov: Op, k: int) -> Recipe:
    rows, square = np.arange(x.size).reshape(-1, k), np.arange(k * k).reshape(k, k)
    whitening = ops.whiten(cov)
    log_precision = log_diagonal(whitening, k)
    residuals = _times_matrix(ops.spread(x - mean, x.size), whitening, rows, square.T)
    root = partial(_correlate, cov, whitening, k)
    density = row_sums(-0.5 * residuals**2, x.size, k) + (log_precision - k * LOG_SQRT_2PI)
    scale = ops.gather(cov, np.tile(np.diagonal(square), len(rows))) ** 0.5
    return Recipe(
        density, lambda: mean + root(normals(x.size))[0], centre=mean, scale=scale, width=k, root=root, cov=cov
    )


def _correlate(cov: Op, whitening: Op, k: int, z: Op) -> tuple[Op, Op]:
    """The Cholesky factor is cov W'."""
    rows, square = np.arange(z.size).reshape(-1, k), np.arange(k * k).reshape(k, k)
    correlated = _times_matrix(_times_matrix(z, whitening, rows, square), cov, rows, square)
    return correlated, log_diagonal(whitening, k) * -float(len(rows))


def _times_matrix(x: Op, matrix: Op, rows: np.ndarray, square: np.ndarray) -> Op:
    if matrix.code == ops.MULTIPLY and matrix.args[0].size == 1:
        return matrix.args[0] * ops.matrix_product(x, matrix.args[1], rows, square)
    return ops.matrix_product(x, matrix, rows, square)


def inverse_wishart(x: Op, df: Op, scale: Op, k: int) -> Recipe:
    square, whitening = np.arange(k * k).reshape(k, k), ops.whiten(x)
    trace = ops.total(ops.matrix_product(whitening, scale, square, square) * whitening)
    halves = 0.5 * df - ops.constant(np.arange(k) / 2)
    constant = -df * (log_diagonal(ops.whiten(scale), k) + k / 2 * math.log(2)) - ops.total(lgamma(halves))
    density = (
        constant + (df + (k + 1.0)) * log_diagonal(whitening, k) - 0.5 * trace - k * (k - 1) / 4 * math.log(math.pi)
    )

    def draw() -> Op:  # the inverse of W' A A' W, with A from Bartlett's decomposition
        chi = ops.scatter((2.0 * exp(log_gammas(halves, k))) ** 0.5, np.diagonal(square), k * k)
        bartlett = chi + ops.constant(np.tri(k, k=-1)) * normals(k * k)
        half = ops.matrix_product(ops.whiten(scale), bartlett, square.T, square)
        inverse_root = ops.whiten(ops.matrix_product(half, half, square, square.T))
        return ops.matrix_product(inverse_root, inverse_root, square.T, square)

    return Recipe(density, draw, Support.COVARIANCE, width=k)


def correlations(z: Op, k: int) -> tuple[Op, Op]:
    """The matrix whose canonical partial correlations are tanh(z), below the diagonal by rows, and the log-Jacobian.

    See Lewandowski, Kurowicka and Joe (2009).
    """
    square, (rows, columns) = np.arange(k * k).reshape(k, k), np.tril_indices(k, -1)
    log_sech = math.log(2) - z - ops.unary(Code.SOFTPLUS, -2.0 * z)
    to_the_left = ops.matrix_product(
        ops.scatter(log_sech, square[rows, columns], k * k), ops.constant(np.tri(k, k=-1)), square, square.T
    )
    identity = ops.constant(np.eye(k))
    root = (ops.scatter(ops.unary(Code.TANH, z), square[rows, columns], k * k) + identity) * exp(to_the_left)
    matrix = identity + (1.0 - identity) * ops.matrix_product(root, root, square, square.T)
    return matrix, ops.constant(k - columns) * log_sech


def lkj(x: Op, eta: Op, k: int) -> Recipe:
    counts = ops.constant(np.arange(1, k))
    log_volume = ops.total(counts * log_beta(ops.lift(0.5), eta + 0.5 * (counts - 1.0)))

    def draw() -> Op:  # the partial correlations are independent, symmetric betas on (-1, 1)
        shapes = eta + ops.constant((k - 2 - np.tril_indices(k, -1)[1]) / 2)
        return correlations(0.5 * (log_gammas(shapes, shapes.size) - log_gammas(shapes, shapes.size)), k)[0]

    density = (2.0 - 2.0 * eta) * log_diagonal(ops.whiten(x), k) - log_volume
    return Recipe(density, draw, Support.CORRELATION, width=k)


ELEMENTWISE: dict[str, Callable[..., Recipe]] = {  # by class name; the arguments are x and the constructor's
    "Normal": _normal,
    "StudentT": _student_t,
    "Cauchy": lambda x, mu, scale: _student_t(x, _ONE, mu, scale),
    "Laplace": _laplace,
    "HalfNormal": lambda x, scale: _half(_normal(x, _ZERO, scale)),
    "HalfStudentT": lambda x, df, scale: _half(_student_t(x, df, _ZERO, scale)),
    "HalfCauchy": lambda x, scale: _half(_student_t(x, _ONE, _ZERO, scale)),
    "LogNormal": _log_normal,
    "Exponential": lambda x, rate: _gamma(x, _ONE, rate),
    "Gamma": _gamma,
    "InverseGamma": _inverse_gamma,
    "GIG": _gig,
    "GH": _gh,
    "Beta": _beta,
    "Uniform": _uniform,
    "Bernoulli": lambda x, p: _binomial(x, _ONE, p),
    "Binomial": _binomial,
    "Poisson": _poisson,
    "NegativeBinomial": _negative_binomial,
    "Likelihood": lambda x, log_density: Recipe(log_density, _refuse_to_draw),
    "Flat": lambda x: Recipe(_ZERO, None),
    "HalfFlat": lambda x: Recipe(_ZERO, None, Support.POSITIVE),
}
