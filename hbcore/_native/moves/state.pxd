from hbcore._native.base.arena cimport Arena
from hbcore._native.mcmc.covariance cimport CovariancePrior
from hbcore._native.mcmc.elliptical cimport Elliptical
from hbcore._native.mcmc.sweep cimport ChainState, Transition
from hbcore._native.mme.equations cimport Equations
from hbcore._native.mme.gram cimport Gram
from hbcore._native.mme.iterative cimport IterativeEquations
from hbcore._native.mme.recoding cimport Recoding
from hbcore._native.mme.rows cimport Rows


cdef enum Change:  # what a move tells the state
    PARAMETERS = 1   # effects, variances, or the prior of the fixed effects
    OFFSET = 2
    WEIGHTS = 4      # of single rows
    COVARIANCE = 8   # of the residuals
    PRECISIONS = 16  # among a factor's levels
    EVERYTHING = 31


cdef struct TermPrior:
    Py_ssize_t factor, start
    CovariancePrior prior
    void* hyperprior  # in the last term of a factor with hyperparameters, whose coordinates end the term's; or NULL


cdef class Setup:
    cdef Arena arena
    cdef readonly Gram gram
    cdef readonly list plan
    cdef readonly object priors
    cdef Py_ssize_t n_terms, widest
    cdef TermPrior* terms
    cdef bint has_scalar
    cdef CovariancePrior scalar
    cdef double* fixed_precision
    cdef double* fixed_side
    cdef double** to_user  # for each factor and then the fixed effects
    cdef double* fixed_origin
    cdef int* order
    cdef double* flat_roots
    cdef Recoding recoding


cdef class State(ChainState):
    cdef Setup setup
    cdef Py_ssize_t n_blocks
    cdef void** blocks
    cdef void** block_of_factor

    cdef double* u
    cdef double scalar, coordinate  # sigma or the dispersion, or one if the model has neither; and its coordinate
    cdef double* shift              # the prior mean of the effects of a factor that `is_shifted`
    cdef int* is_shifted
    cdef double* fixed_precision    # of the fixed effects' normal prior; the next is that times its mean
    cdef double* fixed_side
    cdef Rows rows                  # None if the cross-products are all that is needed
    cdef Gram gram                  # of the working Gaussian model
    cdef double* right_side         # likewise

    cdef Py_ssize_t revision          # counts all changes
    cdef Py_ssize_t weights_revision  # those to the weights
    cdef Py_ssize_t gram_revision     # those to the weights or the precisions
    cdef int stale                    # the changes that the working model has yet to follow

    # What the moves declare when they are made:
    cdef bint is_conditional        # the blocks' model changes from sweep to sweep
    cdef bint is_reweighted         # and so do its weights, which move sigma by several times its sd given them
    cdef bint is_coupled            # some move has a `log_coupling`
    cdef int* has_local_scales      # by factor
    cdef Py_ssize_t n_coefficients  # of beta; some may be outside the equations

    cdef void changed(self, int what) noexcept nogil
    cdef int refresh(self) except -1 nogil
    cdef int rebuild(self) except -1 nogil


cdef class Move(Transition):
    cdef State state
    cdef Py_ssize_t n_recorded, first_recorded
    cdef bint precedes_groups  # in the record

    cdef double log_coupling(self, Block block) noexcept nogil
    cdef void record(self, double* parameters) noexcept nogil


cdef class Block(Move):
    cdef Setup setup
    cdef Gram gram
    cdef Equations equations
    cdef IterativeEquations iterative  # the same, or None if they are factored
    cdef int* holds     # by factor, the fixed effects last
    cdef double scalar  # as of the latest `set_parameters`
    cdef double unit    # the roots are relative to this
    cdef Py_ssize_t revision, gram_revision  # of the state, as the block last knew it
    cdef double* scratch
    cdef double* theta  # room for one Precision's parameters

    cdef Elliptical choose_kernel(self, Py_ssize_t least_rounds, Py_ssize_t most_rounds)
    cdef double set_parameters(self, const double* x, bint relative) noexcept nogil
    cdef double log_parameters(self, const double* x, bint relative) noexcept nogil
    cdef Py_ssize_t place_of(self, Py_ssize_t factor) noexcept nogil
    cdef int find_mode(self) except -1 nogil
    cdef const double* known(self, Py_ssize_t factor) noexcept nogil
    cdef void load_equations(self, double* side) noexcept nogil
    cdef void shift_effects(self, double sign) noexcept nogil
    cdef double inner_product(self, const double* x, const double* y) noexcept nogil
    cdef int enter(self) except -1 nogil
    cdef void leave(self) noexcept nogil
