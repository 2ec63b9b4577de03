"""Independence Metropolis steps in one dimension, from a table of the log-density that is linear between its knots.

Nearly all are accepted, so a draw takes one evaluation and is all but independent of the last.
"""

from libc.math cimport INFINITY, exp, expm1, fabs, isfinite, log, log1p
from libc.string cimport memmove

from hbcore._native.base.rng cimport exponential, uniform

cdef double DEPTH = 20        # below the peak, of the log of a mass that the table need not hold
cdef double FLOOR = 300       # below the peak, of any height in the table
cdef double TOLERANCE = 0.03  # of the height in the middle of a cell, before that becomes a knot
cdef double POOR = 0.02       # the share of the mass in cells that never met it


cdef class Tabulated:
    """The target's argument should be of order one."""

    cdef double insert(self, Target target, Py_ssize_t place, double x) noexcept nogil:
        cdef double value = target.log_density(&x)
        memmove(&self.knots[place + 1], &self.knots[place], (self.count - place) * sizeof(double))
        memmove(&self.heights[place + 1], &self.heights[place], (self.count - place) * sizeof(double))
        self.knots[place], self.heights[place] = x, value if isfinite(value) else -1e300
        self.count += 1
        return self.heights[place]

    cdef void fit(self, Target target, const double* scouts, Py_ssize_t n_scouts) noexcept nogil:
        """From at most 100 points, each followed by its log-density. No table is left if it would fit poorly."""
        cdef Py_ssize_t i, k, side, end, _step
        cdef double peak = -INFINITY, reach, value, width, missed = INFINITY, mass = 1, own
        cdef bint[MOST_KNOTS] is_open  # whether the cell above a knot is still to be halved
        self.count = 0
        for k in range(n_scouts):
            i = 0
            while i < self.count and self.knots[i] < scouts[2 * k]:
                i += 1
            if i == self.count or self.knots[i] > scouts[2 * k]:
                peak = max(peak, self.insert(target, i, scouts[2 * k]))
        for side in range(2):
            reach = 1
            for _step in range(40):
                end = side * (self.count - 1)
                if self.heights[end] + log(reach) < peak - DEPTH:
                    break
                peak = max(peak, self.insert(target, end + side, self.knots[end] + (reach if side else -reach)))
                reach *= 2
        for i in range(MOST_KNOTS):
            is_open[i] = True
        for _step in range(30):
            mass = missed = 0
            for i in range(self.count - 2, -1, -1):
                width = self.knots[i + 1] - self.knots[i]
                own = exp(max(self.heights[i], self.heights[i + 1]) - peak) * width
                mass += own
                if is_open[i] and self.count < MOST_KNOTS and own > exp(-DEPTH) and not target.cancelled[0]:
                    memmove(&is_open[i + 1], &is_open[i], (self.count - i) * sizeof(bint))
                    value = self.insert(target, i + 1, self.knots[i] + 0.5 * width)
                    peak = max(peak, value)
                    value -= 0.5 * (self.heights[i] + self.heights[i + 2])
                    is_open[i] = is_open[i + 1] = fabs(value) > (TOLERANCE if own > 1e-4 else 10 * TOLERANCE)
                missed += own if is_open[i] else 0
            if missed < exp(-DEPTH):
                break
        if not missed < POOR * mass:
            self.count = 0
        for i in range(self.count):
            self.heights[i] = max(self.heights[i] - peak, -FLOOR)
        self.accumulate()

    cdef void accumulate(self) noexcept nogil:
        cdef Py_ssize_t cells = self.count - 1, i, cell = 0
        cdef double total = 0, rise
        for i in range(cells):
            rise = self.heights[i + 1] - self.heights[i]
            self.growths[i] = expm1(rise)
            total += (self.knots[i + 1] - self.knots[i]) * exp(self.heights[i]) * (
                self.growths[i] / rise if rise else 1)
            self.totals[i] = total
        for i in range(cells):
            while cell + 1 < cells and self.totals[cell] < total * i / cells:
                cell += 1
            self.guide[i] = cell

    cdef void enter(self, double x, double log_density) noexcept nogil:
        """Say that another transition has put the chain here. Beyond the table, no step from it is accepted."""
        cdef Py_ssize_t i
        cdef double share
        self.log_ratio = INFINITY
        for i in range(self.count - 1):
            if self.knots[i] <= x <= self.knots[i + 1]:
                share = (x - self.knots[i]) / (self.knots[i + 1] - self.knots[i])
                self.log_ratio = log_density - self.heights[i] - share * (self.heights[i + 1] - self.heights[i])
                return

    cdef void move(self, Target target, Rng* rng, double* x) noexcept nogil:
        cdef Py_ssize_t cells = self.count - 1
        cdef double u = uniform(rng), share = uniform(rng)
        cdef Py_ssize_t i = self.guide[min(<Py_ssize_t>(u * cells), cells - 1)]
        while i + 1 < cells and self.totals[i] < u * self.totals[cells - 1]:
            i += 1
        cdef double rise = self.heights[i + 1] - self.heights[i]
        share = log1p(share * self.growths[i]) / rise if rise else share
        cdef double proposal = self.knots[i] + share * (self.knots[i + 1] - self.knots[i])
        cdef double log_ratio = target.log_density(&proposal) - self.heights[i] - share * rise
        if isfinite(log_ratio) and log_ratio > self.log_ratio - exponential(rng):
            x[0], self.log_ratio = proposal, log_ratio

    cdef int exchange(self, Checkpoint kept) except -1:
        self.count = 2 + kept.count(self.count - 2, MOST_KNOTS - 2)
        self.log_ratio = kept.real(self.log_ratio)
        kept.doubles(self.knots, self.count)
        kept.doubles(self.heights, self.count)
        self.accumulate()
        return 0
