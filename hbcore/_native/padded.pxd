# Small square matrices whose rows, and vectors, are padded with zeros to `ld` values, a multiple of four.
# Whole rows then move through vector registers, with no remainder loops.

from libc.math cimport fabs, sqrt


cdef extern from *:
    """
    #if defined(__GNUC__)
    typedef double hb_lanes __attribute__((vector_size(32), aligned(8), may_alias));
    #define HB_LANES 4
    #define hb_prefetch(address) __builtin_prefetch(address)
    #else
    typedef double hb_lanes;
    #define HB_LANES 1
    #define hb_prefetch(address) ((void)0)
    #endif
    """
    ctypedef double lanes "hb_lanes"  # LANES doubles, with elementwise arithmetic
    enum:
        LANES "HB_LANES"
    void prefetch "hb_prefetch"(const void* address) noexcept nogil


cdef void sandwich(const double* a, const double* a_transposed, bint sparse, const double* s, Py_ssize_t m,
                   double* work, double* out) noexcept nogil


cdef inline Py_ssize_t padded_length(Py_ssize_t m) noexcept nogil:
    return (m + 3) & ~3


cdef inline void combine(const double* rows, const double* weights, Py_ssize_t count, Py_ssize_t ld,
                         double* out) noexcept nogil:
    """out = the weighted sum of one or more rows: A' w."""
    cdef Py_ssize_t j, k
    cdef lanes even, odd  # two sums halve the wait for each addition
    for j in range(ld // LANES):
        even = weights[0] * (<const lanes*>rows)[j]
        if count > 1:
            odd = weights[1] * (<const lanes*>(rows + ld))[j]
            for k in range(1, count >> 1):
                even = even + weights[2 * k] * (<const lanes*>(rows + 2 * k * ld))[j]
                odd = odd + weights[2 * k + 1] * (<const lanes*>(rows + (2 * k + 1) * ld))[j]
            if count & 1:
                odd = odd + weights[count - 1] * (<const lanes*>(rows + (count - 1) * ld))[j]
            even = even + odd
        (<lanes*>out)[j] = even


cdef inline double inner(const double* x, const double* y, Py_ssize_t ld) noexcept nogil:
    cdef Py_ssize_t j
    cdef lanes total = (<const lanes*>x)[0] * (<const lanes*>y)[0]
    cdef double* parts = <double*>&total
    for j in range(1, ld // LANES):
        total = total + (<const lanes*>x)[j] * (<const lanes*>y)[j]
    return (parts[0] + parts[2 % LANES]) + (parts[1 % LANES] + parts[3 % LANES]) if LANES == 4 else parts[0]


cdef inline void add_scaled(double scale, const double* x, double* y, Py_ssize_t length) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(length // LANES):
        (<lanes*>y)[j] = (<lanes*>y)[j] + scale * (<const lanes*>x)[j]


cdef inline void set_scaled(double scale, const double* x, double* y, Py_ssize_t length) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(length // LANES):
        (<lanes*>y)[j] = scale * (<const lanes*>x)[j]


cdef inline void add_square(double scale, const double* x, Py_ssize_t m, Py_ssize_t ld, double* s) noexcept nogil:
    """s += scale x x', rounded alike on both sides of the diagonal."""
    cdef Py_ssize_t i, j
    cdef lanes part
    for j in range(ld // LANES):
        part = (<const lanes*>x)[j]
        for i in range(m):
            (<lanes*>(s + i * ld))[j] = (<lanes*>(s + i * ld))[j] + scale * (x[i] * part)


cdef inline void subtract_cross(const double* x, const double* y, Py_ssize_t m, Py_ssize_t ld,
                                double* s) noexcept nogil:
    """s -= x y' + y x'."""
    cdef Py_ssize_t i, j
    cdef lanes of_x, of_y
    for j in range(ld // LANES):
        of_x, of_y = (<const lanes*>x)[j], (<const lanes*>y)[j]
        for i in range(m):
            (<lanes*>(s + i * ld))[j] = (<lanes*>(s + i * ld))[j] - x[i] * of_y - y[i] * of_x


cdef inline bint has_settled(const double* s, const double* earlier, Py_ssize_t m, Py_ssize_t ld) noexcept nogil:
    """Whether a covariance has changed by no more than one step's rounding, so that going on would gain nothing."""
    cdef Py_ssize_t i, j
    for i in range(m):
        for j in range(i + 1):
            if not fabs(s[i * ld + j] - earlier[i * ld + j]) <= 1e-15 * sqrt(s[i * ld + i] * s[j * ld + j]):
                return False
    return True


cdef inline void copy_rows(const double* source, Py_ssize_t source_ld, Py_ssize_t count, Py_ssize_t m, double* out,
                           Py_ssize_t out_ld) noexcept nogil:
    """Copy rows of m values between padded and packed storage. A call to memcpy would cost more than a row."""
    cdef Py_ssize_t _row, j
    for _row in range(count):
        if m < LANES:
            out[0], out[m >> 1], out[m - 1] = source[0], source[m >> 1], source[m - 1]
        else:
            j = m - LANES
            while j > 0:
                (<lanes*>(out + j))[0] = (<const lanes*>(source + j))[0]
                j -= LANES
            (<lanes*>out)[0] = (<const lanes*>source)[0]
        source += source_ld
        out += out_ld


cdef inline void transpose(const double* a, Py_ssize_t m, Py_ssize_t ld, double* out) noexcept nogil:
    cdef Py_ssize_t i, j
    for i in range(m):
        for j in range(m):
            out[j * ld + i] = a[i * ld + j]


cdef inline void reflect(double* s, Py_ssize_t m, Py_ssize_t ld) noexcept nogil:
    """Copy the lower triangle to the upper."""
    cdef Py_ssize_t i, j
    for i in range(m):
        for j in range(i):
            s[j * ld + i] = s[i * ld + j]
