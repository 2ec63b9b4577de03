from hbcore._native.base.arena cimport Arena


cdef class Cone:
    cdef Arena arena
    cdef Py_ssize_t n_blocks, size, order
    cdef Py_ssize_t n_packed  # the free coordinates come after these
    cdef Py_ssize_t* widths
    cdef Py_ssize_t* first
    cdef double* system
    cdef double* dual
    cdef double* move
    cdef double* dual_move
    cdef double* inverse
    cdef double* trial
    cdef double* scratch
    cdef double* lower  # bounds on the free coordinates, or NULL
    cdef double* upper
    cdef double* face   # the point, the gradient, the step and the curvature, with some coordinates on their bounds

    cdef int bound(self, lower, upper) except -1
    cdef void clamp(self, double* point) noexcept nogil
    cdef void raise_to(self, double power, double* point) noexcept nogil
    cdef bint contains(self, const double* point, double length, const double* direction) noexcept nogil
    cdef double maximise(self, const double* point, const double* gradient, const double* curvature,
                         double* step) noexcept nogil
    cdef double maximise_within_bounds(self, const double* point, const double* gradient, const double* curvature,
                                       double* step) noexcept nogil
    cdef double follow_path(self, const double* point, const double* gradient, const double* curvature,
                            double* step) noexcept nogil
    cdef bint find_direction(self, const double* gradient, const double* curvature, const double* step,
                             double target) noexcept nogil


cdef inline void unpack(const double* packed, Py_ssize_t k, double* matrix) noexcept nogil:
    """The symmetric matrix whose lower triangle, row by row, is `packed`."""
    cdef Py_ssize_t a, b
    for a in range(k):
        for b in range(a + 1):
            matrix[a * k + b] = matrix[b * k + a] = packed[a * (a + 1) // 2 + b]


cdef inline void add_derivative(double scale, const double* matrix, Py_ssize_t k, double* out) noexcept nogil:
    """Add scale x the derivative of trace(matrix G) with respect to the packed entries of G."""
    cdef Py_ssize_t a, b
    for a in range(k):
        for b in range(a):
            out[a * (a + 1) // 2 + b] += scale * (matrix[a * k + b] + matrix[b * k + a])
        out[a * (a + 1) // 2 + a] += scale * matrix[a * k + a]


cdef void add_trace_form(double scale, const double* left, const double* right, Py_ssize_t k, double* out,
                         Py_ssize_t stride) noexcept nogil
