from hbcore._native.arena cimport Arena
from hbcore._native.checkpoint cimport Checkpoint
from hbcore._native.rng cimport Rng
from hbcore._native.tape cimport Machine


cdef class Sites:
    cdef Arena arena
    cdef Machine machine
    cdef Py_ssize_t program, size, together, n_values
    cdef double least_width
    cdef double* x
    cdef double* logs    # the program's result: the conditional log-density of each site that moves
    cdef double* widths
    cdef double* scratch

    cdef void enumerate(self, double* x, Rng* rng) noexcept nogil
    cdef void slice(self, double* x, double* widths, Rng* rng, bint adapt) noexcept nogil
    cdef void move(self, Rng* rng, bint adapt) noexcept nogil
    cdef int exchange(self, Checkpoint kept) except -1
