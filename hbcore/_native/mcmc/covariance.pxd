from hbcore._native.base.arena cimport Arena


cdef struct ScalePrior:
    int density
    bint on_variance
    double lower, upper
    double* parameters


cdef struct CovariancePrior:
    Py_ssize_t k
    Py_ssize_t size, n_scales  # of its coordinates, and of those for standard deviations, which come first
    ScalePrior* scales      # a prior for each column and LKJ(eta) for correlations, or NULL for an inverse Wishart
    double eta
    double wishart_df
    double* wishart_root  # the transposed Cholesky factor of its scale
    double* to_standard   # from the columns that the prior describes to those of the equations
    double* start         # plausible standard deviations
    void* structure       # a Covariance, or NULL if the matrix is unstructured and wholly free; then so are the next
    double* held          # its sds and then its correlations, with NaN for the free ones
    double* first_theta
    double* to_prior      # from the structure's columns to those that `scales` describe; NULL if they are the same
    bint is_padded        # whether held values keep their coordinates, as standard normals that change nothing


cdef CovariancePrior read_prior(prior, Arena arena) except *
cdef bint holds_a_scale(const CovariancePrior* prior) noexcept nogil
cdef void set_start(const CovariancePrior* prior, double* x) noexcept nogil
cdef double log_prior(const CovariancePrior* prior, const double* x, double* root, double* scratch) noexcept nogil
