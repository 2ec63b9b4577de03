"""A chain's state in a mixed model, and what its moves have in common.

The grouping factors are split into blocks that factor cheaply, and every block also holds the fixed effects
(Papaspiliopoulos, Roberts and Zanella, 2020). A block sees a working Gaussian model: a Gram, a right-hand side and
normal priors. Any other move may change that model, and says so with `State.changed`.
"""

from libc.string cimport memcpy

from hbcore._native.base.rng cimport normal
from hbcore._native.base.simd cimport axpy, dot
from hbcore._native.mcmc.checkpoint cimport Checkpoint
from hbcore._native.mcmc.covariance cimport log_prior, read_prior, set_start
from hbcore._native.mcmc.target cimport CORRELATION, LOG_SD, LOG_SLOPE_SD, UNKNOWN, Role
from hbcore._native.mme.iterative cimport equations_for
from hbcore._native.mme.layout cimport Layout
from hbcore._native.terms.hyperprior cimport Hyperprior
from hbcore._native.terms.precision cimport PrecisionAt


cdef inline Py_ssize_t first_hyperparameter(const TermPrior* term) noexcept nogil:
    """Among the term's coordinates."""
    return term.prior.size - ((<Hyperprior>term.hyperprior).size if term.hyperprior else 0)


cdef class Setup:
    """What all chains share. `plan` lists each block's layout with its fewest and most rounds of variance updates.

    `priors` is a `hbcore.mixed.priors.stated.Priors`. `order` lists the Gram's factors as they are to be recorded.
    `flat_roots` are the prior sds of the flat factors' effects, and `recoding` makes beta of those and the dense ones.
    """

    def __init__(self, list plan not None, priors, to_user, fixed_origin, order, flat_roots=(), Recoding recoding=None):
        cdef Gram gram = plan[0][0].gram
        cdef Py_ssize_t f, t = 0, start, p = gram.width[gram.n_factors]
        cdef Hyperprior hyperprior
        self.arena = Arena()
        self.gram, self.plan, self.priors = gram, plan, priors
        self.order = self.arena.hold_ints(order, gram.n_random)
        self.flat_roots, self.recoding = self.arena.hold_doubles(flat_roots, gram.n_factors - gram.n_random), recoding
        if recoding is not None and recoding.n_effects != gram.n_fixed:
            raise ValueError("the recoding does not belong to these equations")
        self.n_terms = sum(map(len, priors.terms))
        self.widest = 1
        self.terms = <TermPrior*>self.arena.zeros(self.n_terms * sizeof(TermPrior))
        for f in range(gram.n_random):
            self.widest = max(self.widest, gram.width[f])
            start = 0
            for prior in priors.terms[f]:
                self.terms[t] = TermPrior(f, start, read_prior(prior, self.arena), NULL)
                start += self.terms[t].prior.k
                t += 1
            if gram.precisions[f].varying:
                hyperprior = priors.hyperprior(f)
                if hyperprior.n_parameters != gram.precisions[f].n_parameters:
                    raise ValueError("the priors do not belong to these equations")
                self.arena.held.append(hyperprior)
                self.terms[t - 1].hyperprior = <void*>hyperprior
                self.terms[t - 1].prior.size += hyperprior.size
        self.has_scalar = priors.scalar is not None
        if self.has_scalar:
            self.scalar = read_prior(priors.scalar, self.arena)
        self.fixed_precision = self.arena.hold_doubles(priors.fixed_precision, p * p)
        self.fixed_side = self.arena.hold_doubles(priors.fixed_side, p)
        self.fixed_origin = self.arena.hold_doubles(fixed_origin, p)
        self.to_user = <double**>self.arena.zeros((gram.n_factors + 1) * sizeof(double*))
        for f, matrix in zip([*range(gram.n_random), gram.n_factors], to_user):
            self.to_user[f] = self.arena.hold_doubles(matrix, gram.width[f] * gram.width[f])


cdef class State(ChainState):
    """One chain's effects and parameters, and the working model. A subclass knows one kind of response.

    `gram` is the setup's, or a copy if anything is to change its values or precisions.
    """

    def __init__(self, Setup setup not None, Gram gram not None, Rows rows=None):
        cdef Py_ssize_t count = gram.n_factors + 1
        self.arena, self.setup, self.gram, self.rows, self.scalar = Arena(), setup, gram, rows, 1
        self.u, self.n_coefficients = self.arena.doubles(gram.size), gram.width[gram.n_factors]
        if setup.recoding is not None:
            self.n_coefficients = setup.recoding.n_chosen
        if gram.n_hyperparameters and gram is setup.gram:
            raise ValueError("a chain with hyperparameters needs a Gram of its own")
        self.fixed_precision, self.fixed_side = setup.fixed_precision, setup.fixed_side
        self.is_shifted, self.has_local_scales = self.arena.ints(count), self.arena.ints(count)
        self.blocks = <void**>self.arena.zeros(len(setup.plan) * sizeof(void*))
        self.block_of_factor = <void**>self.arena.zeros(count * sizeof(void*))

    cdef void changed(self, int what) noexcept nogil:
        """`what` is a sum of `Change`s."""
        self.revision += 1
        self.weights_revision += (what & (WEIGHTS | COVARIANCE)) != 0
        self.gram_revision += (what & (WEIGHTS | COVARIANCE | PRECISIONS)) != 0
        self.stale |= what

    cdef int refresh(self) except -1 nogil:
        """Call this before reading the working model."""
        if self.stale & (OFFSET | WEIGHTS | COVARIANCE):
            self.rebuild()
        self.stale = 0
        return 0

    cdef int rebuild(self) except -1 nogil:
        """Make the Gram and the right-hand side follow the changes in `stale`."""
        return 0

    cdef int exchange(self, Checkpoint kept) except -1:
        self.scalar, self.coordinate = kept.real(self.scalar), kept.real(self.coordinate)
        if kept.restoring:
            self.changed(EVERYTHING)
        return kept.doubles(self.u, self.gram.size)


cdef class Move(Transition):
    """A transition of a mixed model."""

    def __init__(self, State state not None):
        Transition.__init__(self, state)
        self.state = state

    cdef double log_coupling(self, Block block) noexcept nogil:
        """The log-density of what this move holds, as far as it depends on the block's latest parameters."""
        return 0

    cdef void record(self, double* parameters) noexcept nogil:
        """Write `n_recorded` values from `first_recorded` on. Beta comes first, and is already there."""


cdef class Block(Move):
    """Moves some factors' variances and effects, and the fixed effects. `planned` is an item of the setup's plan.

    Its coordinates are the model's scalar, those of the variances, and `n_extra` more.
    """

    def __init__(self, State state not None, planned, Py_ssize_t n_extra=0):
        cdef Layout layout = planned[0]
        cdef Setup setup = state.setup
        cdef Gram own = None if state.gram is setup.gram else state.gram
        cdef Py_ssize_t f, t, size = setup.has_scalar + n_extra
        Move.__init__(self, state)
        self.setup, self.gram, self.scalar, self.revision = setup, state.gram, 1, -1
        self.equations = equations_for(layout, own)
        self.iterative = self.equations if isinstance(self.equations, IterativeEquations) else None
        self.equations.reduced.cancelled = self.cancelled
        self.equations.make_proper()
        self.holds = self.arena.ints(self.gram.n_factors + 1)
        self.scratch = self.arena.doubles(2 * setup.widest ** 2)
        self.theta = self.arena.doubles(self.gram.n_hyperparameters)
        for f in [*layout.members, self.gram.n_factors]:
            self.holds[f], state.block_of_factor[f] = True, <void*>self
        if state.n_blocks == len(setup.plan):
            raise ValueError("the state already has a block for each item of the plan")
        state.blocks[state.n_blocks] = <void*>self
        state.n_blocks += 1
        for t in range(setup.n_terms):
            if self.holds[setup.terms[t].factor]:
                size += setup.terms[t].prior.size
        self.kernel = Elliptical(size, *planned[1:])

    cdef Elliptical choose_kernel(self, Py_ssize_t least_rounds, Py_ssize_t most_rounds):
        return Elliptical(self.kernel.size, least_rounds, most_rounds)

    cdef int start(self) except -1:
        """At plausible values, scattered so that chains can reach different modes."""
        cdef Py_ssize_t least = self.kernel.least_rounds, most = self.kernel.most_rounds, t
        if self.state.is_conditional:  # the other moves hold the variances back, and more rounds cannot cure that
            most = min(most, max(least, 2, self.setup.widest ** 2 // 3, self.kernel.size // 3))
        self.kernel = self.choose_kernel(least, most)
        cdef double* x = self.kernel.x
        if self.setup.has_scalar:
            set_start(&self.setup.scalar, x)
            x += 1
        for t in range(self.setup.n_terms):
            if self.holds[self.setup.terms[t].factor]:
                set_start(&self.setup.terms[t].prior, x)
                if self.setup.terms[t].hyperprior:
                    (<Hyperprior>self.setup.terms[t].hyperprior).set_start(
                        x + first_hyperparameter(self.setup.terms + t))
                x += self.setup.terms[t].prior.size
        x = self.kernel.x
        for t in range(self.kernel.size):
            x[t] += 0.4 * normal(self.state.rng)
        if self.setup.has_scalar:
            self.state.coordinate = x[0]
        return 0

    cdef double set_parameters(self, const double* x, bint relative) noexcept nogil:
        """Set the scalar, and the roots, `relative` to it or not. Returns the log prior density of x."""
        cdef Py_ssize_t t, a, b, k, width
        cdef double* root = self.scratch + self.setup.widest * self.setup.widest
        cdef double total = 0
        cdef TermPrior* term
        if self.setup.has_scalar:
            total = log_prior(&self.setup.scalar, x, &self.scalar, self.scratch)
            x += 1
        self.unit = self.scalar if relative else 1
        for t in range(self.gram.n_random, self.gram.n_factors):
            if self.holds[t]:
                self.equations.roots[t][0] = self.setup.flat_roots[t - self.gram.n_random] / self.unit
        for t in range(self.setup.n_terms):
            term = self.setup.terms + t
            if not self.holds[term.factor]:
                continue
            total += log_prior(&term.prior, x, root, self.scratch)
            if term.hyperprior:
                total += (<Hyperprior>term.hyperprior).log_prior(x + first_hyperparameter(term), self.theta)
                self.gram.move_precision(term.factor, self.theta)
            x += term.prior.size
            k, width = term.prior.k, self.gram.width[term.factor]
            for a in range(k):
                for b in range(k):
                    self.equations.roots[term.factor][(term.start + a) * width + term.start + b] = \
                        root[a * k + b] / self.unit
        return total

    cdef double log_parameters(self, const double* x, bint relative) noexcept nogil:
        """As `set_parameters`, with all else that depends on x beside the working model."""
        cdef double total = self.set_parameters(x, relative)
        cdef Py_ssize_t i
        if self.state.is_coupled:
            for i in range(self.state.n_moves):
                total += (<Move>self.state.moves[i]).log_coupling(self)
        return total

    cdef Py_ssize_t place_of(self, Py_ssize_t factor) noexcept nogil:
        """The place of a factor's first coordinate among the block's."""
        cdef Py_ssize_t place = self.setup.has_scalar, t
        for t in range(self.setup.n_terms):
            if self.setup.terms[t].factor < factor and self.holds[self.setup.terms[t].factor]:
                place += self.setup.terms[t].prior.size
        return place

    cdef Role role_of(self, Py_ssize_t i) noexcept nogil:
        cdef Py_ssize_t t
        cdef TermPrior* term
        i -= self.setup.has_scalar
        if i < 0:
            return LOG_SD
        for t in range(self.setup.n_terms):
            term = self.setup.terms + t
            if not self.holds[term.factor]:
                continue
            if i < term.prior.n_scales:
                return LOG_SD if self.gram.width[term.factor] == 1 else LOG_SLOPE_SD
            if i < term.prior.size:
                return CORRELATION if i < first_hyperparameter(term) else UNKNOWN
            i -= term.prior.size
        return UNKNOWN

    cdef int find_mode(self) except -1 nogil:
        if not self.kernel.find_mode(self) and not self.cancelled[0]:
            raise ValueError("the posterior density is zero at plausible variances; check the priors' scales")
        return 0

    cdef const double* known(self, Py_ssize_t factor) noexcept nogil:
        """What the block takes as given of a factor's effects: all of another's, the prior mean of its own, or NULL."""
        if not self.holds[factor]:
            return self.state.u
        return self.state.shift if self.state.is_shifted[factor] else NULL

    cdef void load_equations(self, double* side) noexcept nogil:
        """With the state's Gram, and with side = this block's part of [Z X]' W (y - Z times the known effects)."""
        cdef Py_ssize_t n = self.gram.n_factors, f, g
        cdef Py_ssize_t* first = self.gram.first
        for f in range(n + 1):
            if self.holds[f]:
                memcpy(side + first[f], self.state.right_side + first[f], (first[f + 1] - first[f]) * sizeof(double))
                for g in range(n):
                    if self.known(g) != NULL:
                        self.gram.multiply(f, g, -1, self.known(g), side)
        if self.gram_revision != self.state.gram_revision and self.gram is not self.setup.gram:
            self.equations.refresh()
        self.gram_revision = self.state.gram_revision
        self.equations.load(side)

    cdef void shift_effects(self, double sign) noexcept nogil:
        """The equations are for the effects less their prior mean."""
        cdef Py_ssize_t* first = self.gram.first
        cdef Py_ssize_t f
        for f in range(self.gram.n_factors):
            if self.holds[f] and self.state.is_shifted[f]:
                axpy(sign, self.state.shift + first[f], self.state.u + first[f], first[f + 1] - first[f])

    cdef double inner_product(self, const double* x, const double* y) noexcept nogil:
        """x'y over this block's random effects."""
        cdef Py_ssize_t* first = self.gram.first
        cdef Py_ssize_t f
        cdef double total = 0
        for f in range(self.gram.n_factors):
            if self.holds[f]:
                total += dot(x + first[f], y + first[f], first[f + 1] - first[f])
        return total

    cdef int enter(self) except -1 nogil:
        """Condition on the rest of the state, so that `log_density` can be used. False if rounding prevents that."""
        if self.setup.has_scalar:
            self.kernel.x[0] = self.state.coordinate
        self.state.refresh()
        return True

    cdef void leave(self) noexcept nogil:
        """After `enter`, give the state the parameters of the latest evaluation, which must be the kernel's."""
        if self.setup.has_scalar:
            self.state.scalar, self.state.coordinate = self.scalar, self.kernel.x[0]
        self.state.changed(PARAMETERS)
        self.revision = self.state.revision

    cdef int exchange(self, Checkpoint kept) except -1:
        cdef Py_ssize_t f, count
        self.scalar, self.unit = kept.real(self.scalar), kept.real(self.unit)
        for f in self.equations.layout.members:
            kept.doubles(self.equations.roots[f], self.gram.width[f] * self.gram.width[f])
            if self.gram.precisions[f].varying:
                count = self.gram.precisions[f].n_parameters
                memcpy(self.theta, (<PrecisionAt>self.gram.precisions[f].varying).theta, count * sizeof(double))
                kept.doubles(self.theta, count)
                self.gram.move_precision(f, self.theta)
        is_current = kept.count(self.revision == self.state.revision, 1)
        self.revision = self.state.revision if is_current else -1
        return self.kernel.exchange(kept)

    def tallies(self):
        return {} if self.iterative is None else {"iterative": True}
