"""Joint draws of many coefficients from few rows, through n x n matrices (Bhattacharya, Chakraborty and Mallick, 2016).

Such columns can fit the rows exactly, and then single coefficients and sigma barely move given each other.
"""

from libc.math cimport INFINITY, exp, log, sqrt
from libc.string cimport memcpy, memset

from hbcore._native.base.rng cimport exponential, normal, uniform
from hbcore._native.base.simd cimport axpy, dot
from hbcore._native.linalg cimport dense
from hbcore._native.mcmc.covariance cimport log_prior

cdef enum:
    CHUNK = 64  # columns weighted at a time
    STEPS = 5   # Metropolis steps for sigma


cdef class RowSpace:
    def __init__(self, Py_ssize_t p, Py_ssize_t n):
        self.arena, self.p, self.n, self.sigma = Arena(), p, n, 1
        self.target, self.work = self.arena.doubles(n), self.arena.doubles(CHUNK * n)
        self.signal, self.root = self.arena.doubles(n * n), self.arena.doubles(n * n)

    cdef double log_density(self, const CovariancePrior* prior, double coordinate) noexcept nogil:
        """Of sigma, with the coefficients integrated out. It sets the root of the target's covariance."""
        cdef Py_ssize_t n = self.n, i
        cdef double total = 0
        if prior != NULL:
            total = log_prior(prior, &coordinate, &self.sigma, self.work)
            total -= 0.5 * self.rounding / self.sigma ** 2
        memcpy(self.root, self.signal, n * n * sizeof(double))
        for i in range(n):
            self.root[i * n + i] += self.sigma * self.sigma / self.weights[i]
        if not dense.cholesky(self.root, n):
            return -INFINITY
        memcpy(self.work, self.target, n * sizeof(double))
        dense.solve_lower(self.root, n, self.work, 1)
        for i in range(n):
            total -= log(self.root[i * n + i])
        return total - 0.5 * dot(self.work, self.work, n)

    cdef void find_signal(self, const double* variances) noexcept nogil:
        cdef Py_ssize_t n = self.n, first = 0, count, j
        memset(self.signal, 0, n * n * sizeof(double))
        while first < self.p:
            count = min(CHUNK, self.p - first)
            memset(self.work, 0, count * n * sizeof(double))
            for j in range(count):
                axpy(variances[first + j], self.matrix + (first + j) * n, self.work + j * n, n)
            dense.add_inner_product(self.matrix + first * n, self.work, count, n, self.signal)
            first += count

    cdef void add_correction(self, const double* variances, double* x) noexcept nogil:
        """Add what the data in `work`, less the matrix times x, say of x."""
        cdef Py_ssize_t n = self.n, j
        dense.add_matrix_vector(-1, self.matrix, self.p, n, True, x, self.work)
        dense.solve_lower(self.root, n, self.work, 1)
        dense.solve_upper(self.root, n, self.work, 1)
        for j in range(self.p):
            x[j] += variances[j] * dot(self.matrix + j * n, self.work, n)

    cdef bint draw_momentum(self, Rng* rng, const double* variances, double* momentum) noexcept nogil:
        """Its covariance is the precision of x at a sigma of one, which this factors. False if rounding prevents it."""
        cdef Py_ssize_t j
        self.find_signal(variances)
        if not self.log_density(NULL, 0) > -INFINITY:
            return False
        for j in range(self.n):
            self.work[j] = sqrt(self.weights[j]) * normal(rng)
        for j in range(self.p):
            momentum[j] = normal(rng) / sqrt(variances[j])
        dense.add_matrix_vector(1, self.matrix, self.p, self.n, False, self.work, momentum)
        return True

    cdef void find_velocity(self, const double* variances, const double* momentum, double* velocity) noexcept nogil:
        """Solve with that precision."""
        cdef Py_ssize_t j
        for j in range(self.p):
            velocity[j] = variances[j] * momentum[j]
        memset(self.work, 0, self.n * sizeof(double))
        self.add_correction(variances, velocity)

    cdef bint draw(self, Rng* rng, const CovariancePrior* prior, const double* variances, double* x) noexcept nogil:
        """A reversible update of sigma, unless its prior is NULL, and then of x. False if rounding prevents it."""
        cdef Py_ssize_t n = self.n, j, _step
        cdef double value, trial, proposed
        self.find_signal(variances)
        if prior != NULL:
            value = self.log_density(prior, self.coordinate)
            if value > -INFINITY:
                for _step in range(STEPS):
                    proposed = self.coordinate + 2 * exp(-2.5 * uniform(rng)) * normal(rng)
                    trial = self.log_density(prior, proposed)
                    if trial > value - exponential(rng):
                        self.coordinate, value = proposed, trial
        if not self.log_density(prior, self.coordinate) > -INFINITY:
            return False
        for j in range(n):
            self.work[j] = self.target[j] - self.sigma * normal(rng) / sqrt(self.weights[j])
        for j in range(self.p):
            x[j] = sqrt(variances[j]) * normal(rng)
        self.add_correction(variances, x)
        return True
