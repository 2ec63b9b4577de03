"""The update of a family's shape parameters, given the linear predictors."""

cimport cython
from libc.math cimport INFINITY, exp, log1p

from hbcore._native.base.simd cimport axpy, dot
from hbcore._native.distributions.densities cimport N_PARAMETERS
from hbcore._native.distributions.densities cimport log_density as density_of
from hbcore._native.mcmc.checkpoint cimport Checkpoint
from hbcore._native.mcmc.covariance cimport ScalePrior, log_prior
from hbcore._native.mcmc.elliptical cimport Elliptical
from hbcore._native.moves.state cimport PARAMETERS, Block, Move
from hbcore._native.moves.transport cimport GlmState

from hbcore._native.families.row_likelihood import LEAST_SHAPE

cdef double least_shape = LEAST_SHAPE


cdef struct Shape:
    ScalePrior prior
    double lower, upper
    double x, value  # its coordinate, which has no bounds, and the user's value
    bint is_held


@cython.final
cdef class FamilyShapes(Move):
    """Its coordinates are that of any dispersion, and those of the free `shapes` of `hbcore.families.shapes`.

    The dispersion is tied to the shapes more closely than to the variances, so the blocks leave it to this move.
    Intercepts are tied to them too, and come last. Each row of `constants` has the coefficients that add one to a
    predictor, for the first few predictors.
    """

    cdef GlmState model
    cdef Py_ssize_t n_shapes
    cdef Shape* shapes
    cdef double* scalars  # as the likelihood takes them
    cdef Py_ssize_t n_intercepts
    cdef double* constants

    def __init__(self, GlmState state not None, shapes, constants):
        cdef Py_ssize_t p = state.gram.width[state.gram.n_factors]
        Move.__init__(self, state)
        priors = state.setup.priors
        if state.setup.has_scalar + len(shapes) != state.likelihood.n_scalars:
            raise ValueError("the shapes do not belong to this likelihood")
        self.model, self.n_shapes, self.n_recorded, self.precedes_groups = state, len(shapes), len(shapes), True
        self.shapes = <Shape*>self.arena.zeros(self.n_shapes * sizeof(Shape))
        self.scalars = self.arena.doubles(state.likelihood.n_scalars)
        for k, shape in enumerate(shapes):
            prior, value, _ = priors.tails[shape.name]
            (code, parameters), (lower, upper) = prior._native(), prior.support()
            value = priors.held.get(shape.name, value)
            self.shapes[k] = Shape(
                ScalePrior(code, False, lower, upper, self.arena.hold_doubles(parameters, N_PARAMETERS)), shape.least,
                shape.most, shape.unbounded(value), value, shape.name in priors.held)
        n_free = state.setup.has_scalar + sum([each.name not in priors.held for each in shapes])
        self.n_intercepts = min(len(constants), state.likelihood.n_predictors) if n_free else 0
        self.constants = self.arena.hold_doubles(constants, len(constants) * p)
        self.kernel = Elliptical(n_free + self.n_intercepts, 1, 2)

    cdef int start(self) except -1:
        cdef Py_ssize_t place = self.state.setup.has_scalar, k
        if place:
            for k in range(self.state.n_blocks):
                (<Block>self.state.blocks[k]).kernel.choose(0, False)
            self.kernel.x[0] = self.state.coordinate
        for k in range(self.n_shapes):
            if not self.shapes[k].is_held:
                self.kernel.x[place], place = self.shapes[k].x, place + 1
        self.place(self.kernel.x)
        return 0

    cdef double place(self, const double* x) noexcept nogil:
        """Give the likelihood these scalars. Returns the log prior density of x."""
        cdef Py_ssize_t first = self.state.setup.has_scalar, k
        cdef double total = 0, scratch
        cdef Shape* shape
        if first:
            total, x = log_prior(&self.state.setup.scalar, x, self.scalars, &scratch), x + 1
        for k in range(self.n_shapes):
            shape = self.shapes + k
            if not shape.is_held:
                shape.x, x = x[0], x + 1
                total += move_shape(shape)
            self.scalars[first + k] = exp(-shape.x) - least_shape
        self.model.likelihood.use_scalars(self.scalars)
        return total

    cdef double intercept(self, Py_ssize_t a) noexcept nogil:
        cdef Py_ssize_t p = self.state.gram.width[self.state.gram.n_factors]
        cdef const double* constant = self.constants + a * p
        return dot(constant, self.state.u + self.state.gram.size - p, p) / dot(constant, constant, p)

    cdef double move_intercepts(self, const double* x) noexcept nogil:
        """With beta and the predictors. Returns beta's log prior density."""
        cdef Py_ssize_t p = self.state.gram.width[self.state.gram.n_factors], n = self.model.likelihood.n_observations
        cdef Py_ssize_t a, i
        cdef double* beta = self.state.u + self.state.gram.size - p
        cdef double* eta = self.model.eta
        cdef double change, total = 0
        if not self.n_intercepts:
            return 0
        for a in range(self.n_intercepts):
            change = x[self.kernel.size - self.n_intercepts + a] - self.intercept(a)
            if not abs(change) < 1e3:  # rounding would spoil the way back
                return -INFINITY
            axpy(change, self.constants + a * p, beta, p)
            for i in range(a * n, (a + 1) * n):
                eta[i] += change
        for i in range(p):
            total += beta[i] * (self.state.fixed_side[i] - 0.5 * dot(self.state.fixed_precision + i * p, beta, p))
        return total

    cdef double log_density(self, const double* x) noexcept nogil:
        cdef double total = self.place(x), dispersion = self.scalars[0] if self.state.setup.has_scalar else 1
        if not total > -INFINITY:
            return -INFINITY
        total += self.move_intercepts(x)
        total += self.model.likelihood.values(self.model.eta, dispersion, self.model.other_values)
        total += self.model.likelihood.constant(dispersion, NULL)
        return total if total > -INFINITY else -INFINITY

    cdef int update(self, bint settle, bint learn) except -1 nogil:
        cdef Py_ssize_t a
        if not self.kernel.size:
            return 0
        for a in range(self.n_intercepts):
            self.kernel.x[self.kernel.size - self.n_intercepts + a] = self.intercept(a)
        if self.state.setup.has_scalar:
            self.kernel.x[0] = self.state.coordinate
        if settle:
            self.kernel.find_mode(self)
        self.kernel.move(self, self.state.rng, True, learn)
        self.place(self.kernel.x)
        self.move_intercepts(self.kernel.x)
        if self.state.setup.has_scalar:
            self.state.scalar, self.state.coordinate = self.scalars[0], self.kernel.x[0]
        self.state.changed(PARAMETERS)
        return 0

    cdef void record(self, double* parameters) noexcept nogil:
        cdef Py_ssize_t k
        for k in range(self.n_shapes):
            parameters[self.first_recorded + k] = self.shapes[k].value

    cdef int exchange(self, Checkpoint kept) except -1:
        self.kernel.exchange(kept)
        self.place(self.kernel.x)
        return 0


cdef double move_shape(Shape* shape) noexcept nogil:
    """Set its value from its coordinate. Returns the coordinate's log prior density, less a constant."""
    cdef double x = shape.x, log_jacobian = 0
    if not abs(x) < 30:
        return -INFINITY
    if shape.lower == -INFINITY:
        shape.value = x
    elif shape.upper == INFINITY:
        shape.value, log_jacobian = shape.lower + exp(x), x
    else:
        shape.value = shape.lower + (shape.upper - shape.lower) / (1 + exp(-x))
        log_jacobian = x - 2 * log1p(exp(x))
    if not shape.prior.lower < shape.value < shape.prior.upper:
        return -INFINITY
    return log_jacobian + density_of(shape.prior.density, shape.value, shape.prior.parameters)
