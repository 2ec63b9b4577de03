from hbcore._native.base.rng cimport Rng


# One draw. NaN if the parameters do not define a distribution.
cdef double gig(Rng* rng, double lam, double chi, double psi) noexcept nogil

# One draw for each chi[i], with lam[i] and psi[i] or one value of both; several times faster than a loop over gig.
# `out` may be one of the inputs.
cdef void fill_gig_each(
    Rng* rng, const double* lam, const double* chi, const double* psi, double* out, Py_ssize_t n
) noexcept nogil
cdef void fill_gig_rows(Rng* rng, double lam, const double* chi, double psi, double* out, Py_ssize_t n) noexcept nogil

# n draws from one distribution.
cdef void fill_gig(Rng* rng, double lam, double chi, double psi, double* out, Py_ssize_t n) noexcept nogil
