"""The sampler of mixed models, and the record of a draw."""

cimport cython
from libc.math cimport sqrt

from hbcore._native.base.arena cimport Arena
from hbcore._native.base.rng cimport Stream
from hbcore._native.base.simd cimport cloned_void, dot
from hbcore._native.linalg cimport dense
from hbcore._native.mcmc.sweep cimport SweepSampler
from hbcore._native.mme.gram cimport Gram
from hbcore._native.moves.state cimport Block, Move, State
from hbcore._native.terms.precision cimport PrecisionAt


cdef inline void transform_levels(const double* matrix, Py_ssize_t k, const double* u, Py_ssize_t m,
                                  double* out) noexcept nogil:
    cdef Py_ssize_t level, a
    for level in range(m):
        for a in range(k):
            out[level * k + a] = dot(matrix + a * k, u + level * k, k)


cdef cloned_void to_user_units(const double* matrix, Py_ssize_t k, const double* u, Py_ssize_t m,
                               double* out) noexcept nogil:
    if k == 1:
        transform_levels(matrix, 1, u, m, out)
    elif k == 2:
        transform_levels(matrix, 2, u, m, out)
    else:
        transform_levels(matrix, k, u, m, out)


cdef class FactorMove(Move):
    """Draws the effects and the sd of a factor of one column that no block holds."""

    cdef void record_latent(self, double* latent) noexcept nogil:
        """Write `n_latent` values beside the factor's effects."""


@cython.final
cdef class MixedSampler(SweepSampler):
    """Records beta, the scalar, the parameters of the moves that precede the groups, each factor's sds,
    correlations and hyperparameters, and the other moves' parameters; and, as latent, each factor's effects. If a
    recoding chooses only some of beta, all of it follows those, and then come the latent values of any `FactorMove`.
    """

    cdef Arena arena
    cdef State state
    cdef Py_ssize_t first_group  # among the recorded parameters
    cdef void** factor_moves     # by factor, or NULL if a block holds it
    cdef double* root
    cdef double* recoded         # beta, and as much to work in

    def __init__(self, State state not None, list moves not None, Stream stream not None):
        cdef Gram gram = state.gram
        cdef Py_ssize_t f, count = state.n_coefficients + state.setup.has_scalar
        cdef Move move
        if state.n_blocks != len(state.setup.plan):
            raise ValueError("the state needs a block for each item of the plan")
        for precedes in (True, False):
            for move in moves:
                if move.precedes_groups == precedes:
                    move.first_recorded, count = count, count + move.n_recorded
            if precedes:
                self.first_group = count
                for f in range(gram.n_random):
                    count += gram.width[f] * (gram.width[f] + 1) + gram.precisions[f].n_parameters
        size = 0 if state.setup.recoding is None else state.setup.recoding.size
        n_latent = gram.first[gram.n_random] + size * (size > state.n_coefficients)
        self.arena, self.state = Arena(), state
        self.factor_moves = <void**>self.arena.zeros(gram.n_random * sizeof(void*))
        for move in moves:
            if isinstance(move, FactorMove):
                self.factor_moves[(<FactorMove>move).factor] = <void*>move
                n_latent += (<FactorMove>move).n_latent
        for f in range(gram.n_random):
            if (self.factor_moves[f] == NULL) == (state.block_of_factor[f] == NULL):
                raise ValueError("each factor needs a block or a move of its own")
        self.root, self.recoded = self.arena.doubles(state.setup.widest ** 2), self.arena.doubles(2 * size)
        SweepSampler.__init__(self, state, moves, stream, count, n_latent)

    def _order(self):
        """One factor may outgrow another."""
        return [self.state.setup.order[i] for i in range(self.state.gram.n_random)]

    def inherit(self, tuning, worth):
        """The blocks start at their earlier variances, and draw their effects given those."""
        SweepSampler.inherit(self, tuning, worth)
        if self.inheritance and self.inheritance.resume(self._kernels(Block)) and self.state.setup.has_scalar:
            self.state.coordinate = (<Block>self.state.blocks[0]).kernel.x[0]

    cdef void record(self, double* parameters, double* latent) noexcept nogil:
        cdef Py_ssize_t n = self.state.gram.n_factors, k = self.state.gram.width[n], i, f, a, b
        cdef Py_ssize_t* first = self.state.gram.first
        cdef double* root = self.root
        cdef double* beta
        cdef double* last = latent + self.n_latent
        cdef double unit, norm
        for i in range(self.state.gram.n_random - 1, -1, -1):
            if self.factor_moves[self.state.setup.order[i]] != NULL:
                last -= (<FactorMove>self.factor_moves[self.state.setup.order[i]]).n_latent
                (<FactorMove>self.factor_moves[self.state.setup.order[i]]).record_latent(last)
        if self.state.setup.recoding is None:
            to_user_units(self.state.setup.to_user[n], k, self.state.u + first[n], 1, parameters)
            for a in range(k):
                parameters[a] += self.state.setup.fixed_origin[a]
        else:
            n, k = self.state.gram.n_random, self.state.setup.recoding.size
            beta = latent + first[n] if k > self.state.n_coefficients else self.recoded + k
            self.state.setup.recoding.apply(self.state.u + first[n], self.recoded, beta)
            for a in range(self.state.n_coefficients):
                parameters[a] = beta[self.state.setup.recoding.chosen[a]]
        if self.state.setup.has_scalar:
            parameters[self.state.n_coefficients] = self.state.scalar / self.state.setup.scalar.to_standard[0]
        for i in range(self.state.n_moves):
            (<Move>self.state.moves[i]).record(parameters)
        parameters += self.first_group
        for i in range(n):
            f = self.state.setup.order[i]
            k = self.state.gram.width[f]
            if self.factor_moves[f] != NULL:
                unit, root[0] = (<FactorMove>self.factor_moves[f]).root, self.state.setup.to_user[f][0]
            else:
                unit = (<Block>self.state.block_of_factor[f]).unit
                dense.multiply(self.state.setup.to_user[f], False,
                               (<Block>self.state.block_of_factor[f]).equations.roots[f], False, k, root)
            for a in range(k):  # k standard deviations, then their k x k correlations
                norm = sqrt(dot(root + a * k, root + a * k, k))
                parameters[a] = unit * norm
                parameters[k + a * k + a] = 1
                for b in range(k):
                    root[a * k + b] /= norm
                for b in range(a):
                    parameters[k + a * k + b] = parameters[k + b * k + a] = dot(root + a * k, root + b * k, k)
            parameters += k * (k + 1)
            for a in range(self.state.gram.precisions[f].n_parameters):
                parameters[a] = (<PrecisionAt>self.state.gram.precisions[f].varying).theta[a]
            parameters += self.state.gram.precisions[f].n_parameters
            to_user_units(self.state.setup.to_user[f], k, self.state.u + first[f], self.state.gram.n_levels[f], latent)
            latent += first[f + 1] - first[f]
