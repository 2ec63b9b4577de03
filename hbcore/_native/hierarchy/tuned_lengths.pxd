from hbcore._native.base.rng cimport Rng
from hbcore._native.hierarchy.local_steps cimport LocalNuts
from hbcore._native.mcmc.nuts cimport Smooth


cdef class TunedHmc(LocalNuts):
    cdef double length      # the mean time of a trajectory; zero while NUTS works alone
    cdef double progress    # of the slowest coordinate in one transition: one less its autocorrelation
    cdef double leaps       # in one transition, on average
    cdef Py_ssize_t n_watched
    cdef double n_seen, n_stiff            # transitions, and their halved steps, since the coordinates last changed
    cdef double n_noted, n_timed, n_leaps  # since the last review
    cdef double* origin_x   # of the watched coordinates, as are the rest
    cdef double* means
    cdef double* squares
    cdef double* jumps      # squared, and summed over all transitions
    cdef double* whole      # likewise over the timed trajectories, weighted by their acceptance
    cdef double* half       # and to their middles

    cdef void transition(self, Smooth target, Rng* rng, bint learn) noexcept nogil
    cdef void run_for(self, Smooth target, Rng* rng, double time, bint learn) noexcept nogil
    cdef void add_jump(self, const double* x, double weight, double* sums) noexcept nogil
    cdef double least_progress(self, const double* sums, double count) noexcept nogil
    cdef void review(self) noexcept nogil
    cdef double slowness(self, double others) noexcept nogil
    cdef void forget(self) noexcept nogil
