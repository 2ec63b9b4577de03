"""The Pólya-Gamma distribution (Polson, Scott and Windle, 2013).

Everything here works on J = 4 PG(b, 2c), whose Laplace transform is (cosh c / cosh sqrt(c^2 + 2s))^b. Its density is
(1 + e^-2c)^b times that of an inverse Gaussian distribution, times an alternating series that lies between 0 and 1.
"""

from libc.math cimport (INFINITY, M_LN2, M_PI, NAN, atan2, ceil, copysign, cos, cosh, exp, expm1, fabs, lgamma, log,
                        log1p, sin, sqrt, tan, tanh)

from hbcore._native.base.chebyshev cimport N_NODES
from hbcore._native.base.rng cimport exponential, normal, uniform

cdef double LIMIT = 1e15
cdef double POLE = M_PI * M_PI / 4  # cosh sqrt(u) is first zero at u = -POLE
cdef double SPLIT = 0.64            # between the two series for b = 1
# Sums of this many draws, by the series or at b = 1, take as long as one draw by inverting the transform.
cdef double MOST_PIECES = 30, MOST_UNITS = 240

cdef enum:
    TILTS_A_UNIT = 8  # b = 1 is tabulated at c = 0, 1/8, 2/8, ...
    N_TILTS = 32
    MOST_STRIPS = 160


cdef struct Strip:
    # A rectangle over the density. The share `inside` of its height is under it, and its width is inside x stretch.
    double start, inside, stretch, height


cdef struct Hat:
    # Strips of equal area, and then an exponential tail with no more than that area.
    int count
    double tail_start, tail_share
    Strip[MOST_STRIPS] strips


cdef Hat[N_TILTS] HATS


cdef inline double unit_mean(double u) noexcept nogil:
    """Of J at b = 1 and c^2 = u, which may be negative."""
    cdef double c = sqrt(fabs(u))
    return 1 if c < 1e-8 else (tanh(c) if u > 0 else tan(c)) / c


cdef inline double unit_variance(double u) noexcept nogil:
    cdef double c = sqrt(fabs(u))
    if fabs(u) < 3e-3:
        return 2.0 / 3 - u * (8.0 / 15 - u * (34.0 / 105 - u * (496.0 / 2835 - u * 2764.0 / 31185)))
    return (unit_mean(u) - (cosh(min(c, 300.0)) if u > 0 else cos(c)) ** -2) / u


cdef double polya_gamma_mean(double shape, double tilt) noexcept nogil:
    return shape * unit_mean(0.25 * tilt * tilt) / 4


cdef double polya_gamma_variance(double shape, double tilt) noexcept nogil:
    return shape * unit_variance(0.25 * tilt * tilt) / 16


cdef inline double complex pair(double real, double imaginary) noexcept nogil:
    cdef double complex z = 0
    z.real, z.imag = real, imaginary
    return z


cdef inline double complex complex_sqrt(double complex z) noexcept nogil:
    cdef double large = sqrt(0.5 * (sqrt(z.real * z.real + z.imag * z.imag) + fabs(z.real)))
    cdef double small = 0.5 * fabs(z.imag) / large if large > 0 else 0
    return pair(large, copysign(small, z.imag)) if z.real >= 0 else pair(small, copysign(large, z.imag))


cdef inline double complex complex_expm1(double complex z) noexcept nogil:
    cdef double grown = expm1(z.real), sine = sin(0.5 * z.imag), cosine = cos(0.5 * z.imag)
    return pair(grown - 2 * sine * sine * (1 + grown), 2 * sine * cosine * (1 + grown))


cdef inline double complex complex_log1p(double complex z) noexcept nogil:
    cdef double excess = z.real * (2 + z.real) + z.imag * z.imag
    return pair(0.5 * (log1p(excess) if excess > -0.5 else log((1 + z.real) ** 2 + z.imag * z.imag)),
                atan2(z.imag, 1 + z.real))


cdef struct Base:
    double u
    double complex root, slope, share  # r = sqrt(u), tanh r and 1 / (1 + e^2r)


cdef inline Base base_at(double u) noexcept nogil:
    cdef double c = sqrt(fabs(u))
    if u >= 0:
        return Base(u, pair(c, 0), pair(tanh(c), 0), pair(1 / (1 + exp(2 * c)), 0))
    return Base(u, pair(0, c), pair(0, tan(c)), pair(0.5, -0.5 * tan(c)))


cdef double complex log_cosh_ratio(const Base* base, double complex change) noexcept nogil:
    """log cosh sqrt(u + change) - log cosh sqrt(u), without cancellation if the change is small."""
    cdef double complex root = complex_sqrt(base.u + change), step, grown
    if change == 0:
        return 0
    step = change / (root + base.root)
    if fabs(step.real) + fabs(step.imag) < 0.1:
        grown = complex_expm1(step)
        return complex_log1p(grown * (grown + base.slope * (2 + grown)) / (2 + 2 * grown))
    if step.real < -300:
        return step + complex_log1p(1 + complex_expm1(-2 * root))
    return step + complex_log1p(base.share * complex_expm1(-2 * step))


cdef double saddle(double mean) noexcept nogil:
    """The u at which `unit_mean` is this, by Newton's method on its reciprocal, which is concave."""
    cdef double u = POLE * (1 / mean - 1) if mean > 1 else 1 / (mean * mean) - 1, own, step
    cdef int _attempt
    for _attempt in range(30):
        own = unit_mean(u)
        step = 2 * own * (own / mean - 1) / unit_variance(u)
        u += step
        if not fabs(step) > 1e-7 * (u + POLE):
            break
    return u


cdef double log_density_by_inversion(double b, double c, double x) noexcept nogil:
    """Bromwich's integral on the parabola u = (rho + i y)^2 - POLE through the saddle point.

    The integrand is a bell that is analytic for |Im y| < rho, so the trapezoid rule converges to rounding error.
    """
    cdef Base tilted = base_at(c * c), base = base_at(max(saddle(x / b), 2 / x - POLE))
    cdef double rho = sqrt(base.u + POLE), total = 0.5 * rho, y, size
    cdef double step = 1 / sqrt(2 * (x + b * unit_variance(base.u) * rho * rho) + 50 / (rho * rho))
    cdef double complex change, exponent
    cdef int k
    for k in range(1, 400):
        y = k * step
        change = pair(-y * y, 2 * rho * y)
        exponent = 0.5 * x * change - b * log_cosh_ratio(&base, change)
        size = exp(exponent.real)
        total += size * (rho * cos(exponent.imag) - y * sin(exponent.imag))
        if size < 1e-17:
            break
    change = base.u - tilted.u
    return log(total * step / M_PI) + 0.5 * x * change.real - b * log_cosh_ratio(&tilted, change).real


cdef inline double alternating_series(double b, double x, double level) noexcept nogil:
    """Its sum, or a partial sum that is on the same side of `level`. The ratio of successive terms only falls."""
    cdef double decay = exp(-2 * (1 + b) / x), term = (2 + b) * decay, total = 1, n = 1, further
    if level < 1 - term and term < 1:
        return 1 - term
    further, term = exp(-4 / x), -term
    while fabs(term) > 1e-18 and n < 500:
        total += term
        decay *= further
        term *= -decay * (n + b) * (2 * n + 2 + b) / ((n + 1) * (2 * n + b))
        n += 1
        if decay * (n + b) * (2 * n + 2 + b) < (n + 1) * (2 * n + b) and fabs(total - level) > fabs(term):
            break
    return total


cdef double log_density(double b, double c, double x) noexcept nogil:
    cdef double log_excess = b * log1p(exp(-2 * c))
    if x < 3 or (2 + b) * exp(-2 * (1 + b) / x) < 0.5:
        return (log_excess + log(b) - 0.5 * (log(2 * M_PI) + 3 * log(x) + (b - c * x) * ((b - c * x) / x))
                + log(alternating_series(b, x, NAN)))
    if x > 1e7 * max(b, 1.0):  # only the slowest of the distribution's gamma terms is left
        return log_excess + b * (c - M_LN2 + log(0.5 * M_PI)) + (b - 1) * log(x) - 0.5 * (POLE + c * c) * x - lgamma(b)
    return log_density_by_inversion(b, c, x)


cdef double polya_gamma_log_density(double shape, double tilt, double x) noexcept nogil:
    return log_density(shape, 0.5 * fabs(tilt), 4 * x) + 2 * M_LN2 if 0 < 4 * x < INFINITY else -INFINITY


cdef inline double inverse_gaussian(Rng* rng, double b, double c) noexcept nogil:
    """With mean b / c and shape b^2 (Michael, Schucany and Haas, 1976), arranged so that c may be zero."""
    cdef double y = normal(rng), k = b * c
    cdef double root = k + 0.5 * y * y + fabs(y) * sqrt(k + 0.25 * y * y)
    return b * (b / root) if uniform(rng) * (root + k) <= root else root / (c * c)


cdef inline double unit_series(double rate) noexcept nogil:
    """1 - 3 e^-2r + 5 e^-6r - ..., for a rate r above 3.1, where the next term is below rounding."""
    cdef double q = exp(-2 * rate)
    return 1 - q * (3 - q * q * (5 - 7 * q * q * q))


cdef double unit_density(double c, double x) noexcept nogil:
    """At b = 1, over cosh c (Devroye, 2009)."""
    if x < SPLIT:
        return sqrt(2 / (M_PI * x)) / x * exp(-0.5 * (1 / x + c * c * x)) * unit_series(2 / x) if x > 0 else 0
    return 0.5 * M_PI * exp(-0.5 * (POLE + c * c) * x) * unit_series(2 * POLE * x)


cdef void build_hat(Hat* hat, double c) noexcept:
    cdef double area = 1 / (128 * cosh(c)), rate = 0.5 * (POLE + c * c), mode = 0.1, high = 0.4
    cdef double x, height, width, inside
    cdef int side, _step
    for _step in range(50):
        width = (high - mode) / 3
        if unit_density(c, mode + width) < unit_density(c, high - width):
            mode += width
        else:
            high -= width
    for side in (-1, 1):
        x = mode
        while x > 0 and (x < SPLIT or 0.5 * M_PI * exp(-rate * x) > rate * area):
            height = unit_density(c, x)
            width = side * area / height
            inside = max(unit_density(c, x + width) / height, 1e-100)
            hat.strips[hat.count] = Strip(x, inside, width / inside, height)
            hat.count += 1
            x += width
    hat.tail_start, hat.tail_share = x, 0.5 * M_PI * exp(-rate * x) / (rate * area)


cdef int tabulated
for tabulated in range(N_TILTS):
    build_hat(HATS + tabulated, tabulated / <double>TILTS_A_UNIT)


cdef double outside_squeeze(Rng* rng, const Hat* hat, double c, int index, double level) noexcept nogil:
    """A draw, or NaN for a rejection."""
    cdef const Strip* strip = hat.strips + index
    cdef double x
    if index < hat.count:
        x = strip.start + uniform(rng) * strip.inside * strip.stretch
        return x if level * strip.height < unit_density(c, x) else NAN
    x = hat.tail_start + 2 * exponential(rng) / (POLE + c * c)
    return x if level < hat.tail_share * unit_series(2 * POLE * x) else NAN


cdef inline double draw_unit(Rng* rng, double c) noexcept nogil:
    """For b = 1: draw at the nearest tabulated c below, and add the rest of the tilt by rejection."""
    if c * TILTS_A_UNIT >= N_TILTS:
        return draw_by_series(rng, 1, c)
    cdef int row = <int>(c * TILTS_A_UNIT), index
    cdef const Hat* hat = HATS + row
    cdef double below = row / <double>TILTS_A_UNIT, rest = 0.5 * (c - below) * (c + below), level, x
    while True:
        level = uniform(rng) * (hat.count + 1)
        index = <int>level
        level -= index
        if level < hat.strips[index].inside:
            x = hat.strips[index].start + level * hat.strips[index].stretch
        else:
            x = outside_squeeze(rng, hat, below, index, level)
        level = uniform(rng)
        if level < 1 - rest * x or level < exp(-rest * x):
            return x


cdef double draw_by_series(Rng* rng, double b, double c) noexcept nogil:
    """Rejection from the inverse Gaussian distribution, in (1 + e^-2c)^b tries on average."""
    cdef double x, level
    while True:
        x, level = inverse_gaussian(rng, b, c), uniform(rng)
        if b == 1 and x < SPLIT and level < 0.994:
            return x
        if x < 40 + 4 * b and level < alternating_series(b, x, level):  # further out it is below the least uniform
            return x


cdef double draw_by_inversion(Rng* rng, double b, double c) noexcept nogil:
    """Rejection from a flat top with exponential sides, for b above 30.

    The characteristic function of a distribution with any tilt is at most (1 + t^2 variance / b)^(-b / 2) in modulus,
    so its density is below 1 / sqrt(2 pi variance (1 - 2 / b)). Undoing the tilt turns that into an exponential bound.
    """
    cdef Base base = base_at(c * c)
    cdef double variance = unit_variance(base.u), mean = b * unit_mean(base.u), rate = sqrt(2 / (b * variance))
    cdef double log_top = -0.5 * log(2 * M_PI * (b - 2) * variance), change, place, drop, x
    cdef double[2] edges
    cdef int side
    for side in range(2):
        change = 2 * rate * (1 - 2 * side)
        edges[side] = mean + (0.5 * log(unit_variance(base.u + change) / variance) - 0.5 * change * mean
                              + b * log_cosh_ratio(&base, change).real) / (0.5 * change)
    while True:
        place = uniform(rng) * (edges[1] - edges[0] + 2 / rate) - 1 / rate
        drop = 0 if 0 <= place <= edges[1] - edges[0] else exponential(rng)
        x = edges[0] - drop / rate if place < 0 else min(edges[0] + place, edges[1]) + drop / rate
        if x > 0 and not log_density(b, c, x) < log_top - drop - exponential(rng):
            return x


cdef double polya_gamma(Rng* rng, double shape, double tilt) noexcept nogil:
    cdef double c = 0.5 * fabs(tilt), total = 0, pieces
    cdef int _piece
    if not (0 < shape <= LIMIT and fabs(tilt) <= LIMIT):
        return NAN
    if shape == 1:
        return 0.25 * draw_unit(rng, c)
    pieces = max(ceil(shape * log1p(exp(-2 * c))), 1.0)  # shapes add, and each piece then takes at most e tries
    if pieces > MOST_PIECES and shape > MOST_UNITS:
        return 0.25 * draw_by_inversion(rng, shape, c)
    if shape < min(MOST_UNITS / MOST_PIECES * pieces, MOST_UNITS + 1):
        for _piece in range(<int>shape):
            total += draw_unit(rng, c)
        shape, pieces = shape - <int>shape, 1
    if shape > 0:
        for _piece in range(<int>pieces):
            total += draw_by_series(rng, shape / pieces, c)
    return 0.25 * total


cdef class PolyaGammaTails(Tails):
    """t = log(x / typical)."""

    cdef double shape, tilt, typical

    cdef void log_densities(self, const double* t, double* out) noexcept:
        cdef int k
        for k in range(N_NODES):
            out[k] = polya_gamma_log_density(self.shape, self.tilt, self.position(t[k])) + t[k] + log(self.typical)

    cdef double coordinate(self, double x) noexcept:
        return log(x / self.typical)

    cdef double position(self, double t) noexcept:
        return self.typical * exp(t)


cdef Tails polya_gamma_tails(double shape, double tilt):
    cdef PolyaGammaTails tails = PolyaGammaTails.__new__(PolyaGammaTails)
    cdef double mean = polya_gamma_mean(shape, tilt)
    tails.shape, tails.tilt, tails.typical = shape, tilt, min(mean, 0.25 * shape * shape)
    tails.width, tails.limit = min(sqrt(polya_gamma_variance(shape, tilt)) / mean, 1.0), 600
    tails.magnitude = 50 / tails.width + 10 / shape
    return tails
