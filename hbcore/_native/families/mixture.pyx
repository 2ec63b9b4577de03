"""Normal mixtures, scale x (skew (w - 1) + sqrt(w) z) with z standard normal, and a sample of n items from one.

Student's t has 1 / w ~ Gamma(df / 2, df / 2). The others have E w = 1: w is exponential for the Laplace, and
GIG with the index lam and sqrt(chi psi) = shape for the NIG (lam = -1/2) and GH. So all have mean zero.

The unconstrained coordinates are log(df - 1); or log(shape), asinh(skew sd(w)) and lam.
"""

cimport cython
from libc.math cimport M_LN2, M_SQRT2, asinh, cosh, exp, log, sinh, sqrt
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

from hbcore._native.base.arena cimport copy_of, data_of
from hbcore._native.base.chebyshev cimport N_NODES, NODES, interpolate, piece_node, piece_of, polynomial
from hbcore._native.base.elementary cimport from_bits, inline_log, to_bits
from hbcore._native.base.simd cimport cloned_double, cloned_void
from hbcore._native.distributions.bessel cimport FIRST_PIECE, N_PIECES, log_kve, look_up, reset_table
from hbcore._native.distributions.densities cimport student_constant
from hbcore._native.distributions.gh cimport Hyperbola, fill_gh_log_density, make_hyperbola
from hbcore._native.distributions.gig_moments cimport raw_moment
from hbcore._native.distributions.mixing cimport (chi_given, draw_mixing, mixing_variance, natural, psi_given,
                                                  with_mean_one)

import numpy as np

cdef enum:
    SPAN = 4          # pieces of a Bessel table, which cover a ratio of four
    SPAN_REPAID = 48  # items
    BATCH = 256


cdef inline double total_of(const double* x, Py_ssize_t n) noexcept nogil:
    """Pairwise, because differences of these sums serve as derivatives."""
    cdef double first = 0, second = 0
    cdef Py_ssize_t i
    if n > 256:
        return total_of(x, n // 2) + total_of(x + n // 2, n - n // 2)
    for i in range(n >> 1):
        first += x[2 * i]
        second += x[2 * i + 1]
    return first + second + (x[n - 1] if n & 1 else 0)


cdef double sum_log1p(const double* along, const double* across, double factor, double* work,
                      Py_ssize_t n) noexcept nogil:
    """The sum of log(1 + factor x squared length), in pieces whose work stays in the cache."""
    cdef Py_ssize_t half = n // 8 * 4
    if n <= 4 * BATCH:
        return sum_few_logs(along, across, factor, work, n)
    return sum_log1p(along, across, factor, work, half) + sum_log1p(along + half, across + half, factor, work, n - half)


cdef cloned_double sum_few_logs(const double* along, const double* across, double factor, double* work,
                                Py_ssize_t n) noexcept nogil:
    """With one logarithm: the products of four items are split into powers of two, and fractions in [1, 2)."""
    cdef Py_ssize_t i, j, quarter = n >> 2
    cdef uint64_t bits, exponents = 0
    cdef double[4] products = [1, 1, 1, 1]
    cdef double rest = 1
    for i in range(n):
        work[i] = 1 + factor * (along[i] * along[i] + across[i])
    for i in range(4 * quarter, n):
        rest *= work[i]
    for i in range(quarter):
        bits = to_bits((work[i] * work[i + quarter]) * (work[i + 2 * quarter] * work[i + 3 * quarter]))
        exponents += (bits >> 52) - 1023
        work[i] = from_bits(bits & 0x000FFFFFFFFFFFFFULL | 0x3FF0000000000000ULL)
    for i in range(quarter >> 2):
        for j in range(4):
            products[j] *= work[4 * i + j]
    for i in range(quarter & ~3, quarter):
        products[0] *= work[i]
    return exponents * M_LN2 + log((products[0] * products[1]) * (products[2] * products[3])) + log(rest)


cdef cloned_void fill_span(BesselTable* table, int64_t first) noexcept nogil:
    """Fill SPAN pieces from one interpolant in log z, good to 1e-11, at the usual cost of one piece."""
    cdef double[N_NODES] wide, values
    cdef double low = piece_node(first, 0), high = piece_node(first + SPAN - 1, N_NODES - 1)
    cdef double middle = 0.5 * log(low * high), reach = 0.5 * log(high / low)
    cdef int64_t piece
    cdef int j
    for j in range(N_NODES):
        wide[j] = log_kve(table.nu, exp(middle + reach * NODES[j])) + table.power * (middle + reach * NODES[j])
    interpolate(wide, wide)
    for piece in range(first, first + SPAN):
        for j in range(N_NODES):
            values[j] = polynomial(wide, (inline_log(piece_node(piece, j)) - middle) / reach)
        interpolate(values, table.pieces[piece - <int64_t>FIRST_PIECE])
        table.ready[piece - <int64_t>FIRST_PIECE] = True


cdef void cover(BesselTable* table, const Hyperbola* density, const double* along, const double* across,
                Py_ssize_t n) noexcept nogil:
    """Fill the spans that these items meet. They start from the least z that the mixture allows."""
    cdef int64_t least = piece_of(density.alpha * density.delta) - <int64_t>FIRST_PIECE, slot
    cdef Py_ssize_t i
    for i in range(n):
        slot = piece_of(density.alpha * sqrt(density.delta ** 2 + along[i] ** 2 + across[i])) - <int64_t>FIRST_PIECE
        if 0 <= least <= slot < N_PIECES - SPAN and not table.ready[slot]:
            fill_span(table, <int64_t>FIRST_PIECE + slot - (slot - least) % SPAN)


@cython.final
cdef class Mixture:
    """Only items of one dimension can be skewed. A variance added to `across` turns each log-density into the lower
    bound for an item known only that well, with w independent of it.
    """

    def __init__(self, Mixing kind, Py_ssize_t n, Py_ssize_t dimension):
        self.arena, self.kind, self.n, self.dimension = Arena(), kind, n, dimension
        self.n_parameters, self.skewed = (1, 0, 2, 3)[<int>kind], kind in (NIG, GH)
        self.along, self.across, self.work = self.arena.doubles(n), self.arena.doubles(n), self.arena.doubles(2 * n)
        self.tables = <BesselTable*>self.arena.zeros(3 * sizeof(BesselTable))
        self.values[2] = -0.5

    cdef double set_mixing(self) noexcept nogil:
        """From `values`. Returns sd(w) if the mixture is skewed."""
        if self.kind == STUDENT_T:
            self.gig, self.spread = natural(-0.5 * self.values[0], self.values[0], 0, 0), 1 / self.values[0]
        elif self.kind == LAPLACE:
            self.gig = natural(1, 0, 2, 0)
        else:
            self.gig = with_mean_one(self.values[2], self.values[0], self.skew)
            return sqrt(mixing_variance(self.gig))
        return 0

    cdef void place(self, const double* x) noexcept nogil:
        """Set the mixture from its coordinates."""
        if self.n_parameters:
            self.values[0], self.log_jacobian = exp(x[0]) + (self.kind == STUDENT_T), x[0]
        if self.kind == GH:
            self.values[2] = x[2]
        cdef double sd = self.set_mixing()
        if self.skewed:
            self.skew = self.gig.skew = self.values[1] = sinh(x[1]) / sd
            self.spread = log(cosh(x[1]))
            self.log_jacobian += self.spread - log(sd)

    cdef void locate(self, double* x) noexcept nogil:
        """Set the mixture from `values`, and write its coordinates."""
        if self.n_parameters:
            x[0] = log(self.values[0] - (self.kind == STUDENT_T))
        if self.skewed:
            x[1] = asinh(self.values[1] * self.set_mixing())
        if self.kind == GH:
            x[2] = self.values[2]
        self.place(x)

    cpdef double centre(self) noexcept nogil:
        """The mean weighted by 1 / w, which is what the data fix best if the mixture is peaked."""
        if self.kind == NIG:
            return -self.skew / (1 + self.values[0])
        if not self.skewed:
            return 0
        return self.skew * (1 / raw_moment(self.gig.lam, sqrt(self.gig.chi), sqrt(self.gig.psi), -1) - 1)

    cdef double log_likelihood(self, double scale) noexcept nogil:
        """With w integrated out."""
        cdef Py_ssize_t n = self.n, i
        cdef double k = self.dimension, df = self.values[0], inverse = 1 / scale, total = -n * k * log(scale)
        cdef Hyperbola density
        if self.kind == STUDENT_T:
            total += n * student_constant(df, <Py_ssize_t>k)
            return total - 0.5 * (df + k) * sum_log1p(self.along, self.across, inverse * inverse / df, self.work, n)
        if self.kind == LAPLACE and k == 1:
            for i in range(n):
                self.work[i] = sqrt(self.along[i] * self.along[i] + self.across[i])
            return total - 0.5 * n * M_LN2 - M_SQRT2 * inverse * total_of(self.work, n)
        density = make_hyperbola(self.gig.lam, sqrt(self.gig.chi), sqrt(self.gig.psi), self.skew, k)
        if self.tables.nu != density.nu or self.tables.power != density.nu:
            reset_table(self.tables, density.nu, density.nu)
        for i in range(n):
            self.work[i], self.work[n + i] = self.along[i] * inverse + self.skew, self.across[i] * inverse * inverse
        if self.kind == GH and n >= SPAN_REPAID:  # the order moves, so a table serves only once
            cover(self.tables, &density, self.work, self.work + n, n)
        fill_gh_log_density(&density, self.tables if n >= SPAN_REPAID or self.kind != GH else NULL, self.work,
                            self.work + n, self.work, n)
        return total + total_of(self.work, n)

    cdef double condition(self, double scale) noexcept nogil:
        """Leaves each item's `chi_given` in `work`, and returns `psi_given`."""
        cdef double inverse = 1 / scale
        cdef Natural gig = self.gig
        cdef Py_ssize_t i
        for i in range(self.n):
            self.work[i] = chi_given(gig, self.along[i] * inverse) + self.across[i] * inverse * inverse + 1e-200
        return psi_given(gig)

    cdef void draw_precisions(self, Rng* rng, double scale, double* out) noexcept nogil:
        """Each 1 / w, given its item."""
        self.condition(scale)
        draw_mixing(rng, self.gig, self.dimension, self.work, True, out, self.n)

    def observe(self, along, across):
        cdef Arena scratch = Arena()
        memcpy(self.along, scratch.hold_doubles(along, self.n), self.n * sizeof(double))
        memcpy(self.across, scratch.hold_doubles(across, self.n), self.n * sizeof(double))

    def move_to(self, x):
        """Set the mixture from its coordinates, and return its parameters."""
        cdef double[3] own
        for i in range(self.n_parameters):
            own[i] = x[i]
        self.place(own)
        return copy_of(self.values, self.n_parameters)

    def coordinates_of(self, values):
        """The inverse of `move_to`, which also sets the distribution."""
        cdef double[3] own
        for i in range(self.n_parameters):
            self.values[i] = values[i]
        self.locate(own)
        return copy_of(own, self.n_parameters)

    def total(self, double scale):
        """The log-likelihood."""
        cdef double value
        with nogil:
            value = self.log_likelihood(scale)
        return value

    def expectations(self, double scale):
        """E(1 / w) and E(w), given each item. The second is left at zero for Student's t."""
        inverses, means = np.empty(self.n), np.zeros(self.n)
        cdef double* inverse = data_of(inverses)
        cdef double* mean = data_of(means)
        cdef double psi = self.condition(scale), nu = self.gig.lam - 0.5 * self.dimension, z, middle
        cdef Py_ssize_t i
        for i in range(3):
            reset_table(self.tables + i, nu + i - 1, 0)
        with nogil:
            for i in range(self.n):
                if self.kind == STUDENT_T:
                    inverse[i] = (self.values[0] + self.dimension) / self.work[i]
                else:
                    z = sqrt(self.work[i] * psi)
                    middle = look_up(self.tables + 1, z)
                    inverse[i] = psi / z * exp(look_up(self.tables, z) - middle)
                    mean[i] = z / psi * exp(look_up(self.tables + 2, z) - middle)
        return inverses, means
