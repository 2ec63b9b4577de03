from hbcore._native.base.arena cimport Arena
from hbcore._native.fitting.ascent cimport Objective
from hbcore._native.mme.equations cimport Equations
from hbcore._native.mme.gram cimport Gram
from hbcore._native.mme.rows cimport Rows


cdef class FlatEffects:
    cdef Arena arena
    cdef Equations equations
    cdef Gram gram
    cdef Rows rows
    cdef double* values    # this and the next five run over all the equations, and matter in those of the flat factors
    cdef double* gradient
    cdef double* step
    cdef double* earlier_gradient
    cdef double* earlier_step
    cdef double* earlier_values
    cdef double* change    # of each row's eta
    cdef double* identity
    cdef double* unused    # the objective's gradient by its point
    cdef Py_ssize_t n_unused

    cdef void predict(self, const double* effects, double* out) noexcept nogil
    cdef void set_gradient(self, const double* row_values) noexcept nogil
    cdef bint factor(self) noexcept nogil
    cdef double find_step(self) noexcept nogil
    cdef double maximise(self, Objective objective, const double* point) noexcept nogil
