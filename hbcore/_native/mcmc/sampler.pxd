from hbcore._native.base.rng cimport Rng, Stream
from hbcore._native.mcmc.checkpoint cimport Checkpoint


cdef class Sampler:
    cdef Stream stream
    cdef Rng* rng
    cdef readonly Py_ssize_t n_parameters  # recorded at every draw
    cdef readonly Py_ssize_t n_latent      # recorded at every draw if memory allows, else thinned and averaged
    cdef volatile bint cancelled           # a step that can take long polls this and returns early

    cdef int step(self, Py_ssize_t iteration, Py_ssize_t warmup) except -1 nogil
    cdef void record(self, double* parameters, double* latent) noexcept nogil
    cdef int exchange(self, Checkpoint kept) except -1
