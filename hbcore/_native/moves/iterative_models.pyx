"""The Gaussian likelihood and sampler on IterativeEquations."""

from libc.string cimport memcpy

from hbcore._native.base.arena cimport Arena, copy_of
from hbcore._native.fitting.reml cimport Likelihood
from hbcore._native.mcmc.checkpoint cimport Checkpoint
from hbcore._native.mcmc.elliptical cimport Elliptical
from hbcore._native.mme.iterative cimport IterativeEquations, IterativeLayout
from hbcore._native.moves.gaussian_sampler cimport GaussianBlock, GaussianSampler, update_gaussian
from hbcore._native.moves.mixed_sampler cimport Block, Setup


cdef class ProbedLikelihood(Likelihood):
    """Its maximum is where the probed gradient vanishes. The values, from other probes, only guard the steps."""

    cdef readonly IterativeEquations iterative
    cdef double* latest_curvature

    def __init__(self, IterativeLayout layout not None, *arguments):
        Likelihood.__init__(self, layout, *arguments)
        self.equations = self.iterative = IterativeEquations(layout)
        self.equations.reduced.cancelled = &self.cancelled
        self.latest_curvature = self.arena.doubles(self.cone.size * self.cone.size)

    cdef double value_at(self, const double* point) noexcept nogil:
        self.equations.load(self.right_side)  # so that it is solved along with the fixed effects
        cdef double value = Likelihood.value_at(self, point)
        self.noise += 0.5 + 2 * self.iterative.excess_error
        return value

    cdef void differentiate(self, double* gradient, double* curvature) noexcept nogil:
        Likelihood.differentiate(self, gradient, curvature)
        if curvature != NULL:
            memcpy(self.latest_curvature, curvature, self.cone.size * self.cone.size * sizeof(double))

    def curvature(self):
        """That of the latest step."""
        return copy_of(self.latest_curvature, (self.cone.size, self.cone.size))

    def solve_at(self, point):
        """Only the effects, and the preconditioner. Returns the value, less the part that needs probes."""
        cdef Arena scratch = Arena()
        cdef double* packed = scratch.hold_doubles(point, self.cone.size)
        cdef Py_ssize_t count = self.iterative.n_probes
        cdef double value
        with nogil:
            self.exact, self.iterative.n_probes = True, 0
            value = self.value_at(packed)
            self.iterative.n_probes = count
        return value


cdef class IterativeSampler(GaussianSampler):
    """One block. The held noise changes its density from sweep to sweep, as other blocks' effects would."""

    cdef IterativeEquations iterative

    def __init__(self, Setup setup not None, *arguments):
        GaussianSampler.__init__(self, setup, *arguments)
        cdef Block block = self.owned[0]
        block.equations = self.iterative = IterativeEquations(setup.plan[0][0])
        block.equations.reduced.cancelled = &self.cancelled
        block.kernel = Elliptical(block.kernel.size, block.kernel.least_rounds, block.kernel.most_rounds)
        block.start(self.rng)

    cdef int settle(self, Py_ssize_t iteration, Py_ssize_t warmup) except -1 nogil:
        if iteration == 0:
            self.sweep(True, False)
        if iteration in (0, warmup // 4):
            self.sweep(True, False)
        return 0

    cdef int update(self, Block block, bint settle, bint learn) except -1 nogil:
        self.iterative.system.stalled = False
        update_gaussian(self, <GaussianBlock>block, True, settle, learn)
        if self.iterative.system.stalled and not (settle or learn):
            raise ValueError("conjugate gradients did not converge while sampling; use solver='direct'")
        return 0

    cdef int exchange(self, Checkpoint kept) except -1:
        kept.doubles(self.iterative.held, self.iterative.system.size)
        return GaussianSampler.exchange(self, kept)

    def tallies(self):
        return {"iterative": True}
