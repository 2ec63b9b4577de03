"""The Gaussian sampler on IterativeEquations."""

from hbcore._native.mcmc.checkpoint cimport Checkpoint
from hbcore._native.mcmc.elliptical cimport Elliptical
from hbcore._native.mme.iterative cimport IterativeEquations
from hbcore._native.moves.gaussian_sampler cimport GaussianBlock, GaussianSampler, update_gaussian
from hbcore._native.moves.mixed_sampler cimport Block, Setup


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
