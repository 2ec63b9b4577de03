from libc.math cimport sqrt

from hbcore._native.base.rng cimport normal
from hbcore._native.mcmc.checkpoint cimport Checkpoint
from hbcore._native.mcmc.sampler cimport Sampler


cdef class Autoregression(Sampler):
    """A standard normal AR(1) chain x, which calls `hook` inside the step `hook_at`.

    Its parameters are x and the count of steps. Its latent value j is `offset + (j + 1) x`.
    """

    cdef double x, rho, offset
    cdef Py_ssize_t steps, hook_at
    cdef object hook
    cdef readonly Py_ssize_t adaptations

    def __init__(self, stream, n_latent=0, rho=0, offset=0, hook=None, hook_at=-1):
        super().__init__(stream, 2, n_latent)
        self.rho, self.offset, self.hook, self.hook_at = rho, offset, hook, hook_at

    cdef int step(self, Py_ssize_t iteration, Py_ssize_t warmup) except -1 nogil:
        self.x = self.rho * self.x + sqrt(1 - self.rho * self.rho) * normal(self.rng)
        self.steps += 1
        self.adaptations += iteration < warmup
        if iteration == self.hook_at:
            with gil:
                self.hook()
        return 0

    cdef int exchange(self, Checkpoint kept) except -1:
        self.x, self.steps = kept.real(self.x), kept.count(self.steps, 10 ** 9)
        return 0

    cdef void record(self, double* parameters, double* latent) noexcept nogil:
        cdef Py_ssize_t j
        parameters[0], parameters[1] = self.x, self.steps
        for j in range(self.n_latent):
            latent[j] = self.offset + (j + 1) * self.x
