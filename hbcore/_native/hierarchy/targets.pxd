from hbcore._native.hierarchy.tape cimport Machine
from hbcore._native.mcmc.nuts cimport Smooth
from hbcore._native.mcmc.target cimport Target


cdef class Density(Smooth):
    cdef Machine machine
    cdef Py_ssize_t size, value_program, gradient_program
    cdef double* position
    cdef double* result  # the log-density, then its gradient
    cdef double temperature


cdef class Standardised(Target):
    cdef Density density
    cdef const double* origin
    cdef const double* scale

    cdef void place(self, const double* y, double* x) noexcept nogil
    cdef void standardise(self, const double* x, double* y) noexcept nogil
