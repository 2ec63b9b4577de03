from hbcore._native.linalg.pcg cimport Pcg
from hbcore._native.mme.equations cimport Equations
from hbcore._native.mme.gram cimport Gram
from hbcore._native.mme.layout cimport Layout


cdef class IterativeLayout(Layout):
    cdef readonly object lower   # the random effects' Z'WZ, as Pcg takes it, with room for the prior
    cdef readonly object order   # the equation in each row
    cdef list relations
    cdef bint leaves_out_flat    # whether the flat factors have a root of zero
    cdef int* sources            # where a Gram holds each entry of `lower`, or -1
    cdef double* prior           # K: at those entries, or if it `is_diagonal` one value for each row
    cdef Py_ssize_t n_prior
    cdef bint is_diagonal
    cdef int* equation_of_row
    cdef int* factor_of_row
    cdef Py_ssize_t* first_row   # by factor
    cdef void** related          # by factor: a Pcg for the precision among its levels, or NULL


cdef class IterativeEquations(Equations):
    cdef IterativeLayout plan
    cdef readonly Pcg system
    cdef readonly Py_ssize_t n_probes
    cdef public Py_ssize_t seed   # of the probes of `invert`
    cdef double tolerance, trace_tolerance
    cdef readonly double excess   # what stands for log det B in log_determinant
    cdef double deviation         # sigma, as of the latest `factor` with a prior
    cdef bint is_map              # whether U stands for the Cholesky factor, in a map from noise to effects
    cdef bint effects_only        # whether `factor` leaves out the fixed effects and the determinant
    cdef bint holds_fixed
    cdef bint is_solved           # whether the first of `solved` is for the side now loaded
    cdef bint only_solves
    cdef double* data             # R' Z'WZ R. If K is diagonal these are the values of C, but for `data_diagonal`.
    cdef double* data_diagonal
    cdef double* prior            # as in the plan
    cdef int** prior_sources      # by factor: NULL unless its precision may change
    cdef double* sides            # R' Z'W [y X], indexed [column][row]
    cdef double* solved           # inv(C) times those
    cdef double* held             # the whitened effects of the latest draw
    cdef double* signs
    cdef double* pair             # two batches of vectors over the equations, whose products estimate inv(C)
    cdef double* samples          # of the traces, indexed [probe][factor][a][b]
    cdef double* sampled_roots
    cdef Py_ssize_t n_traces

    cdef int follow_precision(self, Py_ssize_t f) except -1
    cdef void turn(self, bint transposed, double* x) noexcept nogil
    cdef void assemble(self) noexcept nogil
    cdef void turn_blocks(self, Py_ssize_t row, Py_ssize_t f) noexcept nogil
    cdef void set_side(self, Py_ssize_t column) noexcept nogil
    cdef bint solve_sides(self, Py_ssize_t start, Py_ssize_t stop) noexcept nogil
    cdef bint complete(self, const double* fixed_precision, double weight) noexcept nogil
    cdef void find_noise(self, const double* v, double* noise) noexcept nogil
    cdef bint find_excess(self) noexcept nogil
    cdef bint sample_trace(self, Py_ssize_t f, double* samples, double* blocks, double* on_pattern) noexcept nogil
    cdef void sample_inverse(self, Py_ssize_t f, Py_ssize_t b, double weight, double* blocks,
                             double* on_pattern) noexcept nogil
    cdef void add_products(self, const double* x, const double* y, double weight, double* on_pattern) noexcept nogil
    cdef void subtract_fixed(self, double** traces, double* on_pattern) noexcept nogil


cdef Equations equations_for(Layout layout, Gram gram)
