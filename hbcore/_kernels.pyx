"""The one chain loop."""

from cpython.time cimport perf_counter

from hbcore._native.mcmc.sampler cimport Sampler

import numpy as np

cdef Py_ssize_t MOST_STEPS_BETWEEN_CLOCK_READS = 64


cdef class Chain:
    """Drives one sampler through warm-up and thinning, and fills that chain's rows of the draws.

    `latent` takes draws 0, latent_thin, 2 latent_thin, ... If that skips any, `moments` keeps the latent variables'
    running mean and sum of squared deviations over every draw. A sampler restored after some draws makes the `first`
    of that numbering next.
    """

    cdef readonly Sampler sampler
    cdef readonly Py_ssize_t iteration  # steps made, warm-up included
    cdef readonly Py_ssize_t n_draws    # draws wholly recorded
    cdef readonly object moments
    cdef volatile bint writing
    cdef Py_ssize_t warmup, thin, latent_thin, next_draw_at
    cdef Py_ssize_t skipped             # draws before the first whose latent values are kept
    cdef double[:, ::1] parameters, latent
    cdef double[:, ::1] running         # a view of `moments`
    cdef double[::1] unkept             # takes the latent values of a draw that is not kept

    def __init__(
        self,
        Sampler sampler not None,
        double[:, ::1] parameters not None,
        double[:, ::1] latent not None,
        Py_ssize_t warmup,
        Py_ssize_t thin,
        Py_ssize_t latent_thin,
        Py_ssize_t first=0,
    ):
        if sampler.rng == NULL:
            raise TypeError(f"{type(sampler).__name__} did not call Sampler.__init__")
        if parameters.shape[1] != sampler.n_parameters or latent.shape[1] != sampler.n_latent:
            raise ValueError(
                f"the sampler records {sampler.n_parameters} parameters and {sampler.n_latent} latent values, "
                f"but the variables list {parameters.shape[1]} and {latent.shape[1]}"
            )
        if min(thin, latent_thin) < 1 or first < 0:
            raise ValueError("the thinning must be positive, and the first draw not negative")
        self.skipped = (latent_thin - first % latent_thin) % latent_thin
        if latent.shape[0] * latent_thin < parameters.shape[0] - self.skipped:
            raise ValueError("latent has too few rows for this thinning")
        self.sampler = sampler
        self.parameters, self.latent = parameters, latent
        self.warmup, self.thin, self.latent_thin = warmup, thin, latent_thin
        self.iteration = warmup + first * thin if first else 0
        self.next_draw_at = warmup + (first + 1) * thin
        if latent_thin > 1:
            self.running = self.moments = np.zeros((2, sampler.n_latent))
            self.unkept = np.empty(sampler.n_latent)

    @property
    def is_writing(self):
        """Whether a draw is half recorded. Once this is false after a cancel, nothing is written again."""
        return self.writing

    def advance(self, double seconds):
        """Run for about this long, without the GIL. Returns whether there is more to do."""
        cdef double deadline = perf_counter() + seconds
        cdef Py_ssize_t between_reads = 1, until_read = 1
        with nogil:
            while self.has_work():
                self.sampler.step(self.iteration, self.warmup)
                self.iteration += 1
                if self.iteration == self.next_draw_at:
                    self.next_draw_at += self.thin
                    self.writing = True
                    if not self.sampler.cancelled:  # a cancelled step may have stopped halfway
                        self.record()
                    self.writing = False
                until_read -= 1  # the clock can cost more than a step, so it is read ever more rarely
                if until_read == 0:
                    if perf_counter() >= deadline:
                        break
                    until_read = between_reads = min(2 * between_reads, MOST_STEPS_BETWEEN_CLOCK_READS)
        return self.has_work()

    cdef inline bint has_work(self) noexcept nogil:
        return self.n_draws < self.parameters.shape[0] and not self.sampler.cancelled

    cdef inline void record(self) noexcept nogil:
        cdef Py_ssize_t draw = self.n_draws, n_latent = self.sampler.n_latent
        cdef double* parameters = &self.parameters[draw, 0] if self.sampler.n_parameters else NULL
        cdef double* latent = NULL
        cdef bint kept
        if n_latent:
            kept = draw % self.latent_thin == self.skipped
            latent = &self.latent[draw // self.latent_thin, 0] if kept else &self.unkept[0]
        self.sampler.record(parameters, latent)
        if n_latent and self.latent_thin > 1:
            update_moments(latent, &self.running[0, 0], &self.running[1, 0], n_latent, 1.0 / (draw + 1))
        self.n_draws = draw + 1


cdef void update_moments(const double* x, double* mean, double* squares, Py_ssize_t n, double weight) noexcept nogil:
    """Welford's update, which stays accurate when the mean is far larger than the spread."""
    cdef Py_ssize_t i
    cdef double deviation
    for i in range(n):
        deviation = x[i] - mean[i]
        mean[i] += weight * deviation
        squares[i] += (1 - weight) * deviation * deviation
