from hbcore._native.base.arena cimport Arena


cdef struct ScaleLaw:
    int law
    bint on_variance
    double lower, upper
    double* parameters


cdef struct CovariancePrior:
    Py_ssize_t k
    ScaleLaw* scales      # a law for each column and LKJ(eta) for their correlations, or NULL for an inverse Wishart
    double eta
    double wishart_df
    double* wishart_root  # the transposed Cholesky factor of its scale
    double* to_standard   # from the columns that the prior describes to those of the equations
    double* start         # plausible standard deviations


cdef CovariancePrior read_prior(prior, Arena arena) except *
cdef void set_start(const CovariancePrior* prior, double* x) noexcept nogil
cdef double log_prior(const CovariancePrior* prior, const double* x, double* root, double* scratch) noexcept nogil
