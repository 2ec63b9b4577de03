"""Array entry points to the distribution kernels. They broadcast, release the GIL, and heed Ctrl-C between chunks."""

cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport sqrt

from hbcore._native.distributions cimport bessel, gig_moments
from hbcore._native.base.rng cimport Stream, normal
from hbcore._native.distributions.densities cimport N_PARAMETERS, log_density, prepare, student_constant
from hbcore._native.distributions.gh cimport Hyperbola, fill_gh_log_density, gh_log_density, make_hyperbola
from hbcore._native.distributions.gh_tails cimport gh_tails, gig_tails
from hbcore._native.distributions.gig cimport fill_gig, fill_gig_each
from hbcore._native.distributions.polya_gamma cimport (polya_gamma, polya_gamma_mean, polya_gamma_tails,
                                                       polya_gamma_variance)
from hbcore._native.distributions.tails cimport Tails

import numpy as np

cnp.import_array()

cdef enum:
    CHUNK = 8192
    MAX_OPERANDS = 8

ctypedef double (*Kernel)(const double* arguments) noexcept nogil


cdef class Chunks:
    """Walks the broadcast of some arrays in contiguous chunks: `data[k]` holds `size` elements of the k-th."""

    cdef object iterator, chunk, result
    cdef int count
    cdef Py_ssize_t size
    cdef double* data[MAX_OPERANDS]
    cdef double* out

    def __cinit__(self, *arrays):
        self.count, self.result = len(arrays), np.empty(np.broadcast(*arrays).shape)
        self.out = <double*>cnp.PyArray_DATA(self.result)
        if self.count == 1 and 0 < self.result.size <= CHUNK:  # not worth an iterator's set-up
            self.iterator = iter([np.asarray(arrays[0]).ravel()])
        else:
            flags = ["external_loop", "buffered", "zerosize_ok"]
            self.iterator = np.nditer(arrays, flags, ["readonly"], [np.float64] * self.count, "C", buffersize=CHUNK)

    cdef bint advance(self) except -1:
        PyErr_CheckSignals()
        self.out += self.size
        chunk = next(self.iterator, None)
        if chunk is None:
            return False
        self.chunk = [
            cnp.PyArray_FROM_OTF(part, cnp.NPY_DOUBLE, cnp.NPY_ARRAY_IN_ARRAY)
            for part in (chunk if self.count > 1 else [chunk])
        ]
        for k, part in enumerate(self.chunk):
            self.data[k], self.size = <double*>cnp.PyArray_DATA(part), len(part)
        return True


cdef elementwise(Kernel kernel, tuple arrays):
    cdef Chunks chunks = Chunks(*arrays)
    cdef double[MAX_OPERANDS] arguments
    cdef Py_ssize_t i, k
    while chunks.advance():
        with nogil:
            for i in range(chunks.size):
                for k in range(chunks.count):
                    arguments[k] = chunks.data[k][i]
                chunks.out[i] = kernel(arguments)
    return chunks.result[()]


cdef double log_kv_kernel(const double* a) noexcept nogil:
    return bessel.log_kv(a[0], a[1])


def log_kv_scalar(double nu, double x):
    return bessel.log_kv(nu, x)


def log_kv(nu, x):
    if nu.ndim or x.size < bessel.TABLE_REPAID:
        return elementwise(log_kv_kernel, (nu, x))
    cdef Chunks chunks = Chunks(x)
    cdef bessel.BesselTable table
    cdef Py_ssize_t i
    bessel.reset_table(&table, nu, 0)
    while chunks.advance():
        with nogil:
            for i in range(chunks.size):
                chunks.out[i] = bessel.look_up(&table, chunks.data[0][i]) - chunks.data[0][i]
    return chunks.result


cdef double mass_kernel(const double* a) noexcept nogil:
    return gig_moments.log_scaled_mass(a[0], sqrt(a[1]), sqrt(a[2]))


cdef double moment_kernel(const double* a) noexcept nogil:
    return gig_moments.raw_moment(a[0], sqrt(a[1]), sqrt(a[2]), a[3])


cdef double cumulant_kernel(const double* a) noexcept nogil:
    return gig_moments.cumulant(a[0], sqrt(a[1]), sqrt(a[2]), min(max(<int>a[3], 1), 4))


cdef double mean_log_kernel(const double* a) noexcept nogil:
    return gig_moments.mean_log(a[0], sqrt(a[1]), sqrt(a[2]))


def gig_log_scaled_mass(lam, chi, psi):
    return elementwise(mass_kernel, (lam, chi, psi))


def gig_moment(lam, chi, psi, order):
    return elementwise(moment_kernel, (lam, chi, psi, order))


def gig_cumulant(lam, chi, psi, order):
    return elementwise(cumulant_kernel, (lam, chi, psi, order))


def gig_mean_log(lam, chi, psi):
    return elementwise(mean_log_kernel, (lam, chi, psi))


def gig_derivatives(double lam, const double[::1] chi, double psi):
    """A row for each chi: see N_DERIVATIVES in gig_moments.pxd."""
    out = np.empty((chi.shape[0], gig_moments.N_DERIVATIVES))
    cdef double[:, ::1] rows = out
    cdef Py_ssize_t first, n = chi.shape[0]
    cdef int status
    for first in range(0, n, 32 * CHUNK):
        PyErr_CheckSignals()
        with nogil:
            status = gig_moments.fill_derivatives(lam, &chi[first], psi, &rows[first, 0], min(n - first, 32 * CHUNK))
        if status < 0:
            raise MemoryError
    return out


def gig_draws(Stream stream not None, lam, chi, psi, shape):
    """The parameters must broadcast to the shape."""
    cdef Chunks chunks
    cdef double[::1] flat
    cdef double one_lam, one_chi, one_psi
    cdef Py_ssize_t first, n
    if isinstance(lam, float) and isinstance(chi, float) and isinstance(psi, float):
        one_lam, one_chi, one_psi, out = lam, chi, psi, np.empty(shape)
        flat, n = out.reshape(-1), out.size
        for first in range(0, n, 32 * CHUNK):
            PyErr_CheckSignals()
            with nogil:
                fill_gig(&stream.state, one_lam, one_chi, one_psi, &flat[first], min(n - first, 32 * CHUNK))
        return out
    chunks = Chunks(lam, np.broadcast_to(chi, shape), psi)
    while chunks.advance():
        with nogil:
            fill_gig_each(&stream.state, chunks.data[0], chunks.data[1], chunks.data[2], chunks.out, chunks.size)
    return chunks.result


cdef double polya_gamma_mean_kernel(const double* a) noexcept nogil:
    return polya_gamma_mean(a[0], a[1])


cdef double polya_gamma_variance_kernel(const double* a) noexcept nogil:
    return polya_gamma_variance(a[0], a[1])


def polya_gamma_moments(shape, tilt):
    return elementwise(polya_gamma_mean_kernel, (shape, tilt)), elementwise(polya_gamma_variance_kernel, (shape, tilt))


def polya_gamma_draws(Stream stream not None, shape, tilt):
    cdef Chunks chunks = Chunks(shape, tilt)
    cdef Py_ssize_t i
    while chunks.advance():
        with nogil:
            for i in range(chunks.size):
                chunks.out[i] = polya_gamma(&stream.state, chunks.data[0][i], chunks.data[1][i])
    return chunks.result


def normal_mixture(Stream stream not None, w, mu, beta):
    """mu + beta w + sqrt(w) z, for new standard normals z."""
    cdef Chunks chunks = Chunks(w, mu, beta)
    cdef double root, drift
    cdef Py_ssize_t i
    while chunks.advance():
        with nogil:
            for i in range(chunks.size):
                root, drift = sqrt(chunks.data[0][i]), chunks.data[2][i]
                chunks.out[i] = chunks.data[1][i] + root * ((drift * root if drift else 0) + normal(&stream.state))
    return chunks.result


def prepared(int density, shape, arguments):
    """The kernel's parameters for each element of the broadcast arguments, along a last axis."""
    out = np.zeros((*shape, N_PARAMETERS))
    for column, argument in enumerate(arguments):
        out[..., column] = argument
    cdef double[:, ::1] rows = out.reshape(-1, N_PARAMETERS)
    cdef Py_ssize_t first, i
    for first in range(0, rows.shape[0], <int>CHUNK):
        PyErr_CheckSignals()
        with nogil:
            for i in range(first, min(first + CHUNK, rows.shape[0])):
                prepare(density, &rows[i, 0])
    out.flags.writeable = False
    return out


cdef row_numbers(parameters):
    first = parameters[..., 0]
    return np.arange(first.size).reshape(first.shape)


def logpdf(int density, x, parameters):
    cdef const double[:, ::1] rows = parameters.reshape(-1, N_PARAMETERS)
    if parameters.ndim == 1 and x.ndim == 0:
        return np.float64(log_density(density, x, &rows[0, 0]))
    cdef Chunks chunks = Chunks(x, row_numbers(parameters))
    cdef Py_ssize_t i
    while chunks.advance():
        with nogil:
            for i in range(chunks.size):
                chunks.out[i] = log_density(density, chunks.data[0][i], &rows[<Py_ssize_t>chunks.data[1][i], 0])
    return chunks.result[()]


cdef double student_kernel(const double* a) noexcept nogil:
    return student_constant(a[0], <Py_ssize_t>a[1])


def student_log_constant(df, dimension):
    return elementwise(student_kernel, (df, dimension))


cdef double gh_kernel(const double* a) noexcept nogil:
    cdef Hyperbola shape = make_hyperbola(a[0], sqrt(a[1]), sqrt(a[2]), a[3], a[4])
    return gh_log_density(&shape, NULL, a[5], a[6])


def gh_logpdf(lam, chi, psi, beta, int dimension, along, across):
    """In whitened coordinates: see gh.pxd. `across` is None in one dimension."""
    if not all([isinstance(parameter, float) for parameter in (lam, chi, psi, beta)]):
        return elementwise(gh_kernel, (lam, chi, psi, beta, dimension, along, across))
    cdef Hyperbola shape = make_hyperbola(lam, sqrt(chi), sqrt(psi), beta, dimension)
    cdef Chunks chunks = Chunks(along) if across is None else Chunks(along, across)
    cdef bessel.BesselTable table
    cdef bessel.BesselTable* chosen = &table if chunks.result.size >= bessel.TABLE_REPAID else NULL
    bessel.reset_table(&table, shape.nu, shape.nu)
    while chunks.advance():
        with nogil:
            fill_gh_log_density(&shape, chosen, chunks.data[0], chunks.data[1], chunks.out, chunks.size)
    return chunks.result[()]


cdef int let_others_run() except -1:
    """For loops that hold the GIL, as those over a shared table of tails must."""
    with nogil:
        pass
    return PyErr_CheckSignals()


cdef class TailFunctions:
    """Tails and quantiles of Pólya-Gamma, GIG or GH distributions, from a row of parameters each. Keeps one table."""

    cdef const double[:, ::1] rows
    cdef object index
    cdef Tails tails
    cdef Py_ssize_t loaded

    def __cinit__(self, parameters):
        self.rows = np.ascontiguousarray(parameters).reshape(-1, parameters.shape[parameters.ndim - 1])
        self.index = row_numbers(parameters)
        self.loaded = -1

    cdef double evaluate(self, Py_ssize_t row, double x, bint upper, bint inverse) except? -1:
        cdef const double* p = &self.rows[row, 0]
        if row != self.loaded:
            let_others_run()
            if self.rows.shape[1] == 2:
                self.tails = polya_gamma_tails(p[0], p[1])
            elif self.rows.shape[1] == 3:
                self.tails = gig_tails(p[0], p[1], p[2])
            else:
                self.tails = gh_tails(p[0], p[1], p[2], p[3], p[4])
            self.loaded = row
        return self.tails.quantile(x, upper) if inverse else self.tails.tail(x, upper)

    def __call__(self, x, bint upper, bint inverse):
        if x.ndim == self.index.ndim == 0:
            return self.evaluate(0, x, upper, inverse)
        x, index = np.broadcast_arrays(x, self.index)
        out = np.array(x, dtype=float, order="C")
        cdef double[::1] values = out.reshape(-1)
        cdef const Py_ssize_t[:] row, order
        cdef bint several = self.rows.shape[0] > 1
        cdef Py_ssize_t i, k
        if several:  # visit each distribution once
            row = index.flatten()
            order = np.argsort(row, kind="stable")
        for k in range(values.shape[0]):
            if k % CHUNK == 0:
                let_others_run()
            i = order[k] if several else k
            values[i] = self.evaluate(row[i] if several else 0, values[i], upper, inverse)
        return out
