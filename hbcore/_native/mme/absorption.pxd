from hbcore._native.base.arena cimport Arena
from hbcore._native.base.threads cimport MOST_PARTS
from hbcore._native.linalg.cholesky cimport Cholesky
from hbcore._native.mme.coefficients cimport Coefficients
from hbcore._native.mme.layout cimport Layout


cdef struct Room:  # for one batch
    double* panel
    double* product
    double* scratch


cdef class Absorption:
    cdef Arena arena
    cdef Layout layout
    cdef Coefficients coefficients
    cdef double* inverse_root  # inv(L) and E for each slot, indexed [a][b][slot]
    cdef double* whitener
    cdef double* prior         # each slot's prior precision
    cdef double* pooled_weights
    cdef double* right_side    # this and the next two are indexed [a][level in absorbed order]
    cdef double* first_vector
    cdef double* second_vector
    cdef double** side_moments
    cdef Room room
    # Batches that are too narrow for BLAS are shared among threads: by bands of the factor's rows where they write to
    # it, and batch by batch where they read it.
    cdef Py_ssize_t n_bands, n_shares
    cdef int[MOST_PARTS + 1] band_starts, share_starts
    cdef Room[MOST_PARTS] rooms

    cdef void load(self, const double* right_side) noexcept nogil
    cdef double factor(self, const double* root, Cholesky reduced) noexcept nogil
    cdef double forward(self, double* reduced_side) noexcept nogil
    cdef void whiten_side(self, const double* side, const double* prior_side, double* reduced_side,
                          double* out) noexcept nogil
    cdef void backward(self, const double* reduced_solution, const double* noise, double* u, double* v) noexcept nogil
    cdef void invert(self, Cholesky inverse, double* blocks, double* on_pattern) noexcept nogil
