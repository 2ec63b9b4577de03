"""A family's log-density under one link, and its wrappers: truncation, zero inflation and censoring."""

from libc.math cimport INFINITY
from libc.string cimport memcpy, memset

from hbcore._native.base.wide_vectors cimport cloned_void
from hbcore._native.families.jets cimport add, choose, constant, log1m_exp, subtract
from hbcore._native.families.links cimport N_LINKS, log_add_exp, softplus

import numpy as np

# In the order of `Link`.
LINK_NAMES = "logit", "probit", "cloglog", "identity", "log", "identity", "inverse", "sqrt", "log", "identity"


cdef inline Jet truncated(double y, Jet density, Jet at_zero) noexcept nogil:
    """Given that y is positive. With zero inflation this makes a hurdle."""
    return choose(y > 0, subtract(density, log1m_exp(at_zero)), constant(-1e300))


cdef inline void inflate_at(Order order, Batch* b) noexcept nogil:
    """With odds e^z a row is zero, and otherwise it has the density f. So it has (f + e^z [y = 0]) / (1 + e^z)."""
    cdef double by_t = b.by_t[<int>ZERO_INFLATION], by_s = b.by_s[<int>ZERO_INFLATION]
    cdef Py_ssize_t i
    cdef Jet odds, row
    for i in range(b.n):  # gathering the zeros would cost more than this sum for the others does
        odds, row = variable(b.eta[<int>ZERO_INFLATION][i], by_t, by_s), load(&b.result, i)
        store(choose(b.y[i] > 0, row, log_add_exp(odds, row)), order, &b.result, i)
    if order != WHOLE or by_t or by_s:  # those who ask for whole jets read only the derivatives
        for i in range(b.n):
            store(subtract(load(&b.result, i), softplus(variable(b.eta[<int>ZERO_INFLATION][i], by_t, by_s))), order,
                  &b.result, i)


cdef inline void wrap_at(Order order, bint truncate, Batch* b) noexcept nogil:
    cdef Py_ssize_t i
    if not truncate:
        inflate_at(order, b)
        return
    for i in range(b.n):
        store(truncated(b.y[i], load(&b.result, i), load(&b.spare, i)), order, &b.result, i)


cdef cloned_void wrap(bint truncate, Batch* batch) noexcept nogil:
    if batch.order == VALUES:
        wrap_at(VALUES, truncate, batch)
    elif batch.order == SLOPES:
        wrap_at(SLOPES, truncate, batch)
    else:
        wrap_at(WHOLE, truncate, batch)


cdef Py_ssize_t find_tails(Loops loops, Link link, const Batch* batch, bint of_upper, Batch* own,
                           Py_ssize_t* places) noexcept nogil:
    """Gather the censored rows at their first finite limit, or else the intervals at their upper one."""
    cdef Py_ssize_t i, a
    cdef double lower, upper
    memcpy(own, batch, <char*>batch.y - <char*>batch)  # all that precedes the arrays of rows
    own.n = 0
    for i in range(batch.n):
        lower, upper = batch.y[i], batch.trials[i]
        own.y[own.n], places[own.n] = upper if of_upper or lower == -INFINITY else lower, i
        for a in range(<int>ZERO_INFLATION):
            own.eta[a][own.n] = batch.eta[a][i]
        own.n += (lower < upper) & ((not of_upper) | (upper - lower < INFINITY))
    loops.write_tails(link, own)
    return own.n


cdef void censor(Loops loops, Link link, Batch* batch) noexcept nogil:
    """Replace the density of each censored row with the probability between its limits, from the smaller tails."""
    cdef Batch own
    cdef Py_ssize_t[BATCH] places
    cdef Py_ssize_t i, j
    cdef Jet larger, smaller
    cdef bint is_low
    for j in range(find_tails(loops, link, batch, False, &own, places)):
        i = places[j]
        store(load(&own.spare if batch.trials[i] == INFINITY else &own.result, j), batch.order, &batch.result, i)
        store(load(&own.spare, j), batch.order, &batch.spare, i)
    for j in range(find_tails(loops, link, batch, True, &own, places)):
        i = places[j]
        is_low = batch.result.value[i] < batch.spare.value[i]
        larger = load(&own.result, j) if is_low else load(&batch.spare, i)
        smaller = load(&batch.result, i) if is_low else load(&own.spare, j)
        if smaller.value < larger.value:  # unless rounding has closed the interval
            store(add(larger, log1m_exp(subtract(smaller, larger))), batch.order, &batch.result, i)
        else:
            store(add(larger, constant(-37)), batch.order, &batch.result, i)


cdef dict densities_by_link(Loops loops, bint (*has_link)(Link) noexcept nogil, distribution):
    cdef Density density
    cdef int link
    found = {}
    for link in range(<int>N_LINKS):
        if has_link(<Link>link):
            found[LINK_NAMES[link]] = density = Density.__new__(Density)
            density.loops, density.link = loops, <Link>link
            density.has_dispersion, density.n_shapes = distribution.has_dispersion, len(distribution.shapes)
    return found


cdef class Density:
    """Immutable. It leaves out the terms that hold no parameter."""

    def __init__(self, Density base not None, bint truncate=False, bint inflate=False, bint censor=False):
        if censor and base.loops.write_tails == NULL:
            raise ValueError("the family has no tails for censoring")
        self.n_shapes, self.is_censored = base.n_shapes, base.is_censored or censor
        self.loops, self.link, self.has_dispersion = base.loops, base.link, base.has_dispersion
        self.is_truncated, self.is_inflated = base.is_truncated or truncate, base.is_inflated or inflate

    cdef void evaluate(self, Batch* batch, bint with_normaliser) noexcept nogil:
        """Fill in the batch's result. A count's normaliser is zero at zero, so the wrappers do not need it."""
        cdef double[BATCH] y
        cdef Py_ssize_t i
        if self.is_censored:  # the family must not take the upper limits for trials
            for i in range(batch.n):
                y[i], batch.trials[i] = batch.trials[i], 1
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
        if self.is_censored:
            memcpy(batch.trials, y, sizeof(y))
            censor(self.loops, self.link, batch)

    def __call__(self, y, trials, eta, log_dispersion=0.0, logit_of_zero=0.0, log_shapes=(), double unit=1):
        """The log-density, for arrays that broadcast. It is fastest if the shapes seldom change along the last axis."""
        cdef Batch batch
        cdef const double[:] ys, sizes, mean, dispersion, zero  # NumPy 2.0's iterator does not keep to "contig"
        cdef const double[:] first, second, third
        cdef double[:] out
        cdef Py_ssize_t start, i
        if len(log_shapes) != self.n_shapes:
            raise ValueError(f"the family has {self.n_shapes} shape parameters, not {len(log_shapes)}")
        memset(&batch, 0, sizeof(Batch))
        batch.unit = unit
        inputs = [y, trials, eta, log_dispersion, logit_of_zero, *log_shapes] + [0.0] * (MOST_SHAPES - self.n_shapes)
        flags, modes = ["external_loop", "buffered", "zerosize_ok"], [["readonly", "aligned"]] * len(inputs)
        with np.nditer([*inputs, None], flags, [*modes, ["writeonly", "allocate"]], [float] * (len(inputs) + 1),
                       order="C") as pieces:
            for ys, sizes, mean, dispersion, zero, first, second, third, out in pieces:
                start = 0
                with nogil:
                    while start < out.shape[0]:
                        batch.log_shapes, batch.n = [first[start], second[start], third[start]], 0
                        for i in range(start, min(start + BATCH, out.shape[0])):
                            if i > start and (first[i] != first[start] or second[i] != second[start]
                                              or third[i] != third[start]):
                                break
                            batch.y[batch.n], batch.trials[batch.n] = ys[i], sizes[i]
                            batch.eta[<int>MEAN][batch.n] = mean[i] / unit
                            batch.eta[<int>DISPERSION][batch.n] = dispersion[i]
                            batch.eta[<int>ZERO_INFLATION][batch.n] = zero[i]
                            batch.n += 1
                        self.evaluate(&batch, True)
                        for i in range(batch.n):
                            out[start + i] = batch.result.value[i]
                        start += batch.n
            return pieces.operands[len(inputs)]
