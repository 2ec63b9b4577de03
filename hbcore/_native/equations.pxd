from hbcore._native.absorption cimport Absorption
from hbcore._native.arena cimport Arena
from hbcore._native.cholesky cimport Cholesky
from hbcore._native.gram cimport Gram
from hbcore._native.layout cimport Layout


cdef class Equations:
    cdef Arena arena
    cdef Gram gram
    cdef Layout layout
    cdef Absorption absorbed
    cdef Cholesky reduced
    cdef double** roots          # set by the caller: for each factor, a k x k matrix R with R R' = G / sigma^2
    cdef double log_determinant
    cdef Py_ssize_t n_effects    # the members' and the fixed effects
    cdef bint has_scalars, has_blocks
    cdef double* right_side      # this and the next two are in the reduced matrix's order
    cdef double* solution
    cdef double* scales
    cdef double* scratch

    cdef void scale_matrix(self, bint transposed) noexcept nogil
    cdef void scale_vector(self, bint transposed) noexcept nogil
    cdef void load(self, const double* right_side) noexcept nogil
    cdef bint factor(self, const double* fixed_precision, double weight) noexcept nogil
    cdef double forward(self, const double* fixed_side, double weight) noexcept nogil
    cdef void backward(self, const double* noise, double* u, double* v) noexcept nogil
    cdef double* fixed_root(self) noexcept nogil
    cdef void invert(self, bint with_fixed, double** blocks) noexcept nogil
