from hbcore._native.linalg.sparse_rows cimport SparseRows
from hbcore._native.statespace.augmented cimport Augmented


cdef struct Sensitivity:
    # Given all the data, b = estimate + root u, where u is standard normal. Matrices are ld x ld.
    double* estimate
    double* root
    double* slopes       # of the smoother's r in u
    double* spread       # the slopes of the smoothed state in u
    double* conditional  # the latest smoothed covariance given b, packed


cdef inline Py_ssize_t sensitivity_size(Py_ssize_t ld) noexcept nogil:
    return (4 * ld + 1) * ld


cdef void place_sensitivity(Sensitivity* s, Py_ssize_t ld, double* memory) noexcept nogil
cdef void start_sensitivity(Sensitivity* s, const Augmented* a, bint means_only) noexcept nogil
cdef void revise_estimate(Sensitivity* s, Augmented* a, const double* r, double* shift) noexcept nogil
cdef bint separate(Sensitivity* s, Augmented* a, double* information, const double* smoothed) noexcept nogil
cdef void move_slopes(Sensitivity* s, Augmented* a, SparseRows* back) noexcept nogil
cdef void find_spread(Sensitivity* s, Augmented* a, const double* effects, const double* filtered) noexcept nogil
cdef void add_spread(Sensitivity* s, Augmented* a, double* cov) noexcept nogil
cdef double observe_slopes(Sensitivity* s, Augmented* a, const double* z, const double* entry,
                           const double* loadings) noexcept nogil
