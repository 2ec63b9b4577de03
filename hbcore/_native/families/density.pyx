"""A family's log-density under one link, and the two wrappers that any count family takes."""

from libc.string cimport memcpy, memset

from hbcore._native.base.simd cimport cloned_void
from hbcore._native.families.jets cimport add, choose, constant, log1m_exp, subtract
from hbcore._native.families.links cimport N_LINKS, log_add_exp, logit

import numpy as np

LINK_NAMES = ("logit", "probit", "cloglog", "log")  # in the order of `Link`


cdef inline Jet truncated(double y, Jet density, Jet at_zero) noexcept nogil:
    """Given that y is positive. With zero inflation this makes a hurdle."""
    return choose(y > 0, subtract(density, log1m_exp(at_zero)), constant(-1e300))


cdef inline Jet inflated(double y, Jet density, Linked chance) noexcept nogil:
    """With this chance y is zero, and otherwise it has the density."""
    cdef Jet kept = add(chance.log_complement, density)
    return choose(y > 0, kept, log_add_exp(chance.log, kept))


cdef inline void wrap_at(Order order, bint truncate, Batch* b) noexcept nogil:
    cdef Py_ssize_t i
    cdef double by_t = b.by_t[<int>ZERO_INFLATION], by_s = b.by_s[<int>ZERO_INFLATION]
    cdef Linked chance
    if truncate:
        for i in range(b.n):
            store(truncated(b.y[i], load(&b.result, i), load(&b.spare, i)), order, &b.result, i)
    else:
        for i in range(b.n):
            chance = logit(variable(b.eta[<int>ZERO_INFLATION][i], by_t, by_s))
            store(inflated(b.y[i], load(&b.result, i), chance), order, &b.result, i)


cdef cloned_void wrap(bint truncate, Batch* batch) noexcept nogil:
    if batch.order == VALUES:
        wrap_at(VALUES, truncate, batch)
    elif batch.order == SLOPES:
        wrap_at(SLOPES, truncate, batch)
    else:
        wrap_at(WHOLE, truncate, batch)


cdef dict densities_by_link(Loops loops, bint (*has_link)(Link) noexcept nogil, bint has_dispersion):
    cdef Density density
    cdef int link
    found = {}
    for link in range(<int>N_LINKS):
        if has_link(<Link>link):
            found[LINK_NAMES[link]] = density = Density.__new__(Density)
            density.loops, density.link, density.has_dispersion = loops, <Link>link, has_dispersion
    return found


cdef class Density:
    """Immutable. It leaves out the terms that hold no parameter."""

    def __init__(self, Density base not None, bint truncate=False, bint inflate=False):
        self.loops, self.link, self.has_dispersion = base.loops, base.link, base.has_dispersion
        self.is_truncated, self.is_inflated = base.is_truncated or truncate, base.is_inflated or inflate

    cdef void evaluate(self, Batch* batch, bint with_normaliser) noexcept nogil:
        """Fill in the batch's result. A count's normaliser is zero at zero, so the wrappers do not need it."""
        cdef double[BATCH] y
        if self.is_truncated:
            memcpy(y, batch.y, sizeof(y))
            memset(batch.y, 0, sizeof(y))
            self.loops.write_density(self.link, batch)
            batch.spare = batch.result
            memcpy(batch.y, y, sizeof(y))
        self.loops.write_density(self.link, batch)
        if with_normaliser and self.has_dispersion:
            self.loops.add_normaliser(batch)
        if self.is_truncated:
            wrap(True, batch)
        if self.is_inflated:
            wrap(False, batch)

    def __call__(self, y, trials, eta, log_dispersion=0.0, logit_of_zero=0.0):
        """The log-density, for arrays that broadcast."""
        cdef Batch batch
        cdef const double[:] ys, sizes, mean, dispersion, zero  # NumPy 2.0's iterator does not keep to "contig"
        cdef double[:] out
        cdef Py_ssize_t start, i
        memset(&batch, 0, sizeof(Batch))
        flags, modes = ["external_loop", "buffered", "zerosize_ok"], [["readonly", "aligned"]] * 5
        with np.nditer([y, trials, eta, log_dispersion, logit_of_zero, None], flags,
                       [*modes, ["writeonly", "allocate"]], [float] * 6, order="C") as pieces:
            for ys, sizes, mean, dispersion, zero, out in pieces:
                for start in range(0, out.shape[0], BATCH):
                    batch.n = min(<Py_ssize_t>BATCH, out.shape[0] - start)
                    for i in range(batch.n):
                        batch.y[i], batch.trials[i] = ys[start + i], sizes[start + i]
                        batch.eta[<int>MEAN][i], batch.eta[<int>DISPERSION][i] = mean[start + i], dispersion[start + i]
                        batch.eta[<int>ZERO_INFLATION][i] = zero[start + i]
                    self.evaluate(&batch, True)
                    for i in range(batch.n):
                        out[start + i] = batch.result.value[i]
            return pieces.operands[5]
