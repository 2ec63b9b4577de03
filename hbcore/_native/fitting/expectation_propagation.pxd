from hbcore._native.fitting.laplace cimport Laplace

cdef enum:
    N_RULES = 8


cdef struct Rule:
    Py_ssize_t size
    double* nodes
    double* weights


cdef class ExpectationPropagation(Laplace):
    cdef public double tolerance  # of the sites' distance from rest
    cdef public bint is_laplace
    cdef bint has_sites
    cdef Rule[N_RULES] rules
    cdef double* shift
    cdef double* spread
    cdef double* at_mean     # each row's log-likelihood at its eta
    cdef double* moments[3]  # of (eta - its mean) / spread, under the true likelihood over the site

    cdef bint choose_rule(self) noexcept nogil
    cdef bint start_from_mode(self) noexcept nogil
    cdef bint find_means(self) noexcept nogil
    cdef bint find_marginals(self) noexcept nogil
    cdef void weigh_node(self, Py_ssize_t q) noexcept nogil
    cdef double find_moments(self) noexcept nogil
    cdef void update_sites(self, double damping) noexcept nogil
    cdef bint propagate(self) noexcept nogil
