"""The cdf, sf and quantiles of a smooth density, with full relative accuracy in both tails.

Panels are laid outwards from the bulk, each so narrow that a polynomial matches the density on it. Their masses are
summed from each end inwards, so a small tail is never a difference.
"""

from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.float cimport DBL_EPSILON
from libc.math cimport INFINITY, NAN, exp, expm1, fabs, isnan, log, log1p, pow

from hbcore._native.base.chebyshev cimport NODES, chebyshev_series, polynomial, power_series
from hbcore._native.base.elementary cimport inline_exp

cdef enum:
    MAX_PANELS = 800  # on each side
    SHALLOW = 70      # panels reach masses of e^-SHALLOW at first,
    DEEP = 780        # and past the least double once a tail below SHALLOW_TAIL is asked for
    HEADROOM = 100    # masses are stored times e^HEADROOM, so that none is subnormal

cdef double SHALLOW_TAIL = 1e-15
cdef double LOG_RANGE = 3  # of the density on one panel: an exponential with this range is matched to 1e-15


cdef double integrate(Panel* panel, const double* logs) noexcept:
    """Fill in the panel's integral and mass. Returns the relative error of the interpolant."""
    cdef double[N_NODES + 1] series
    cdef double unit = exp(logs[0] + HEADROOM + log(0.5 * panel.width))
    cdef int k
    for k in range(N_NODES):
        series[k] = inline_exp(logs[k] - logs[0])
    chebyshev_series(series, series)
    cdef double error = (fabs(series[N_NODES - 1]) + 0.1 * fabs(series[N_NODES - 2])) / series[0]
    series[0], series[N_NODES] = 2 * series[0], 0
    panel.integral[0] = panel.mass = 0
    for k in range(1, N_NODES):
        panel.integral[k] = unit * (series[k - 1] - series[k + 1]) / (2 * k)
        panel.integral[0] += panel.integral[k] if k % 2 else -panel.integral[k]
        panel.mass += 2 * panel.integral[k] if k % 2 else 0
    power_series(panel.integral, panel.integral)
    return error


cdef double solve(const Panel* panel, double mass) noexcept:
    """The place in [-1, 1] with this much of the panel's mass below it."""
    cdef double[N_NODES] density
    cdef int k
    for k in range(N_NODES):
        density[k] = (k + 1) * panel.integral[k + 1] if k + 1 < N_NODES else 0
    # Start from the exponential with the same slope at the middle, and finish by Newton's method.
    cdef double rate = 2 * density[1] / density[0], share = min(max(mass / panel.mass, 0.0), 1.0), step
    cdef double u = 2 * (log1p(share * expm1(rate)) / rate if fabs(rate) > 1e-3 else share) - 1
    for _ in range(40):
        step = (polynomial(panel.integral, u) - mass) / polynomial(density, u)
        u = min(max(u - step, -1.0), 1.0)
        if fabs(step) < 1e-8:
            break
    return u


cdef class Tails:
    """A subclass supplies a coordinate t in which its normalised density is smooth. Use it with the GIL held."""

    def __cinit__(self):
        self.storage = <Panel*>PyMem_Malloc(2 * MAX_PANELS * sizeof(Panel))
        if self.storage == NULL:
            raise MemoryError

    def __dealloc__(self):
        PyMem_Free(self.storage)

    cdef void log_densities(self, const double* t, double* out) noexcept:
        """At the N_NODES points of one panel."""

    cdef double coordinate(self, double x) noexcept:
        return x

    cdef double position(self, double t) noexcept:
        return t

    cdef int march(self, int side) except -1:
        """Lay the panels below (0) or above (1) the centre, and return their number."""
        cdef double direction = 2 * side - 1, edge = self.centre, width = self.width
        cdef double highest, lowest, error, rounding, tolerance, fall, factor
        cdef double[N_NODES] t, logs
        cdef int count = 0, k
        cdef Panel* panel
        for _ in range(8 * MAX_PANELS):
            width = min(width, self.limit + 1 - direction * edge)
            width = fabs((edge + direction * width) - edge)  # so that panels meet exactly
            if count == MAX_PANELS or not width > 0:
                break
            panel = self.storage + <int>MAX_PANELS + (count if side else -1 - count)
            panel.start, panel.width = edge if side else edge - width, width
            for k in range(N_NODES):
                t[k] = panel.start + 0.5 * width * (1 + NODES[k])
            self.log_densities(t, logs)
            highest, lowest = -INFINITY, INFINITY
            for k in range(N_NODES):
                highest, lowest = max(highest, logs[k]), min(lowest, logs[k])
            if not highest - lowest < 1.3 * LOG_RANGE:
                width *= max(LOG_RANGE / (highest - lowest), 0.2) if highest - lowest < INFINITY else 0.2
                continue
            error = integrate(panel, logs)
            # Rounding, of the log-density and of its argument, sets a floor under the error.
            rounding = self.magnitude + fabs(highest) + fabs(edge) * (highest - lowest) / width
            tolerance = 1e-13 + 2 * DBL_EPSILON * rounding
            factor = pow(tolerance / error, 1.0 / N_NODES)
            if not error <= tolerance:
                width *= 0.8 * factor
                continue
            count, edge = count + 1, edge + direction * width
            fall = direction * (logs[0] - logs[N_NODES - 1]) / (t[N_NODES - 1] - t[0])
            if fall > 0 and (highest + log(width) < -self.depth or direction * edge >= self.limit):
                self.end_slope[side] = fall
                return count
            width *= min(2.0, LOG_RANGE / (highest - lowest), 0.9 * factor if error > 0.05 * tolerance else 1.25)
        raise ValueError("the distribution is too narrow or too wide for its cdf to be computed in double precision")

    cdef int build(self, double depth) except -1:
        cdef int n_below, k
        self.count, self.depth = 0, depth
        n_below = self.march(0)
        self.count = n_below + self.march(1)
        self.panels = self.storage + <int>MAX_PANELS - n_below
        cdef Panel* first = self.panels
        cdef Panel* last = first + self.count - 1
        first.below = first.mass / expm1(self.end_slope[0] * first.width)
        last.above = last.mass / expm1(self.end_slope[1] * last.width)
        for k in range(1, self.count):
            first[k].below = first[k - 1].below + first[k - 1].mass
            last[-k].above = last[1 - k].above + last[1 - k].mass
        self.total = last.below + last.mass + last.above
        return 0

    cdef double mass_beyond(self, double t, bint upper) noexcept:
        cdef const Panel* panel = self.panels
        cdef int n = self.count, half
        cdef double mass
        while n > 1:
            half = n >> 1
            panel += half if panel[half].start <= t else 0
            n -= half
        cdef double offset = t - panel.start
        if offset < 0:
            mass = panel.below * exp(self.end_slope[0] * offset)
            return self.total - mass if upper else mass
        if offset > panel.width and panel == self.panels + self.count - 1:
            mass = panel.above * exp(self.end_slope[1] * (panel.width - offset))
            return mass if upper else self.total - mass
        mass = polynomial(panel.integral, 2 * offset / panel.width - 1)
        return panel.above + (panel.mass - mass) if upper else panel.below + mass

    cdef double tail(self, double x, bint upper) except? -1:
        """The probability above or below x."""
        if isnan(x):
            return NAN
        if self.count == 0:
            self.build(SHALLOW)
        cdef double t = self.coordinate(x), probability = self.mass_beyond(t, upper) / self.total
        if probability < SHALLOW_TAIL and self.depth < DEEP and fabs(t) < INFINITY:
            self.build(DEEP)
            probability = self.mass_beyond(t, upper) / self.total
        return min(probability, 1.0)

    cdef double quantile(self, double q, bint upper) except? -1:
        """The inverse of `tail`, for q in (0, 1)."""
        if isnan(q):
            return NAN
        if q > 0.5:
            q, upper = 1 - q, not upper
        if self.count == 0 or (q < SHALLOW_TAIL and self.depth < DEEP):
            self.build(DEEP if q < SHALLOW_TAIL else SHALLOW)
        cdef int inwards = -1 if upper else 1, n = self.count, half
        cdef const Panel* panel = self.panels + (n - 1 if upper else 0)
        cdef double mass = q * self.total
        while n > 1:
            half = inwards * (n >> 1)
            panel += half if (panel[half].above if upper else panel[half].below) <= mass else 0
            n -= n >> 1
        cdef double outside = panel.above if upper else panel.below, offset
        if mass < outside:
            offset = inwards * log(mass / outside) / self.end_slope[upper] + (panel.width if upper else 0)
        else:
            offset = 0.5 * panel.width * (1 + solve(panel, panel.mass - (mass - outside) if upper else mass - outside))
        return self.position(panel.start + offset)
