"""What the chain loop needs from a sampler."""


cdef class Sampler:
    """The state of one chain, with a step that needs no GIL."""

    def __init__(self, Stream stream not None, Py_ssize_t n_parameters, Py_ssize_t n_latent=0):
        self.stream = stream
        self.rng = &stream.state
        self.n_parameters = n_parameters
        self.n_latent = n_latent

    def cancel(self):
        """Ask the running step to return soon. Its result is discarded."""
        self.cancelled = True

    cdef int step(self, Py_ssize_t iteration, Py_ssize_t warmup) except -1 nogil:
        """Make one transition. A sampler may adapt only while iteration < warmup."""
        raise TypeError("a sampler must define step")

    cdef void record(self, double* parameters, double* latent) noexcept nogil:
        """Write the current state, in the user's units."""
