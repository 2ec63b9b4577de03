from hbcore._native.base.arena cimport Arena
from hbcore._native.base.rng cimport Rng
from hbcore._native.hierarchy.tape cimport Machine
from hbcore._native.mcmc.checkpoint cimport Checkpoint
from hbcore._native.mcmc.slice cimport Slice


cdef class Sites:
    cdef Arena arena
    cdef Machine machine
    cdef Py_ssize_t program, size, together, n_values
    cdef double least_width
    cdef double* x
    cdef double* logs    # the program's result: the conditional log-density of each site that moves
    cdef double* widths
    cdef double* scratch
    cdef double* recent  # for each of a few sites: running means of x, its squared deviation and its squared jump
    cdef Slice* windows

    cdef void enumerate(self, double* x, Rng* rng) noexcept nogil
    cdef void slice(self, double* x, double* widths, Rng* rng, bint adapt) noexcept nogil
    cdef void move(self, Rng* rng, bint adapt) noexcept nogil
    cdef double progress(self) noexcept nogil
    cdef int exchange(self, Checkpoint kept) except -1
