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

    cdef int exchange(self, Checkpoint kept) except -1:
        """Show the checkpoint all that a step after the warm-up takes from earlier ones, but for the stream."""
        raise TypeError("a sampler must define exchange")

    def checkpoint(self, stored=None):
        """After a draw: the state from which the chain can go on. Given one, a new sampler takes it up."""
        cdef Checkpoint kept = Checkpoint(stored)
        self.exchange(kept)
        self.rng.a, self.rng.b, self.rng.c, self.rng.counter = [kept.whole(word, 8) for word in self.stream.words]
        return kept.finish()

    def tallies(self):
        """What the chain has counted or summed beside its draws, by name."""
        return {}
