from hbcore._native.families.row_likelihood cimport RowLikelihood
from hbcore._native.fitting.mixed_objective cimport MixedObjective
from hbcore._native.mme.rows cimport Rows


cdef class Laplace(MixedObjective):
    cdef Rows rows            # of the predictors that are not held, and without X
    cdef Rows fixed_rows      # those that X feeds
    cdef Rows stacked_rows    # all of them
    cdef RowLikelihood likelihood
    cdef double dispersion
    cdef Py_ssize_t first_scalar  # its place in a point
    cdef double* scalars      # the family's, at the latest point
    cdef double* by_scalars   # the gradient's part for them
    cdef Rows gap_rows        # `rows` with X, if those are the gaps between thresholds; otherwise None
    cdef double* start
    cdef double* fixed_part   # the offset plus X beta; this and the next seven have one item a row
    cdef double* eta
    cdef double* change
    cdef double* score
    cdef double* weight
    cdef double* slope
    cdef double* first_spare
    cdef double* second_spare
    cdef double* by_held      # stacked rows: the derivatives by the held predictors, as they are summed
    cdef double* stacked      # room for two sets of stacked rows
    cdef double* latest_terms  # their part of the latest point
    cdef double* covariance   # of the effects given y, laid out like the Gram's values
    cdef double* weighing
    cdef double* square       # room for a dense matrix
    cdef bint is_concave      # at the latest expansion
    cdef bint is_expanded     # whether eta, the score, the weights and the Gram are those of a mode
    cdef bint is_factored     # whether the factor is still that of the Gram at these covariances
    cdef bint has_fixed       # whether the Gram has X's blocks
    cdef double roughness     # the error in the value that stopping short of the mode has left
    cdef bint skips_value     # whether only the gradient will be read
    cdef readonly Py_ssize_t n_nodes  # of the Gauss-Hermite rule of a subclass
    cdef double* nodes
    cdef double* node_weights
    cdef readonly Laplace restriction  # what REML adds, or None
    cdef double* restriction_gradient
    cdef bint is_profiled              # whether the sparse fixed effects are at their best, so that it counts

    cdef void move_to(self, const double* point) noexcept nogil
    cdef bint factor_or_ridge(self) noexcept nogil
    cdef bint factor_with_ridge(self, double ridge) noexcept nogil
    cdef bint factor_with_weights(self) noexcept nogil
    cdef bint factor_with_fixed(self) noexcept nogil
    cdef void find_leverages(self, double* out) noexcept nogil
    cdef double log_prior(self, const double* v) noexcept nogil
    cdef double completed(self, double value) noexcept nogil
    cdef void find_curvature(self, double* curvature) noexcept nogil
    cdef double penalised(self, const double* eta, const double* v) noexcept nogil
    cdef void solve(self, const double* row_values, double* u, double* v) noexcept nogil
    cdef void add_random(self, const double* u, double* out) noexcept nogil
    cdef double step_from_eta(self, bint with_fixed, double* u, double* v) noexcept nogil
    cdef double newton_target(self, double* u, double* v) noexcept nogil
    cdef void begin_mode(self) noexcept nogil
    cdef double find_mode(self) noexcept nogil
    cdef double widest_effect(self) noexcept nogil
    cdef void make_definite(self, double* curvature) noexcept nogil
    cdef void add_by_parameter(self, Py_ssize_t k, const double* row_values, double* gradient) noexcept nogil
    cdef void write_fixed_gradient(self, const double* row_values, double* gradient) noexcept nogil
    cdef void sum_scalar_slopes(self, const double* scalars, double* slopes) noexcept nogil
    cdef void write_scalar_curvature(self, double* curvature) noexcept nogil
