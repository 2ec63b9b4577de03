"""Exact GIG draws, by rejection from the log-concave bell of bell.pxd.

The "hat" is the envelope from which proposals are drawn.
The reciprocal of GIG(lam, chi, psi) is GIG(-lam, psi, chi), so the bell is always taken with a >= b.
"""

from libc.math cimport INFINITY, M_LN2, NAN, exp, expm1, fabs, log, log1p, sqrt

from hbcore._native.base.elementary cimport Exponentials, exponentials, inline_exp, inline_log, rough_log
from hbcore._native.base.rng cimport exponential, normal, standard_gamma, uniform
from hbcore._native.base.simd cimport cloned_void
from hbcore._native.distributions.bell cimport near_decay
from hbcore._native.distributions.gig_moments cimport make_log_gig

cdef enum:
    BATCH = 128
    N_STRIPS = 640       # the target; a few more may be needed to cover the density
    MAX_STRIPS = 768
    STRIPS_REPAID = 1500  # draws


cdef struct Outline:
    # The bell, the w at its peak, and the distances to either side at which the hat touches it.
    double a, b, mode, left, right


cdef struct Side:
    # The hat is flat as far as `edge`, then falls exponentially (Devroye 2014, with cheaper points of contact).
    double edge, scale


cdef struct Proposal:
    double s, log_hat


cdef inline bint is_regular(double lam, double chi, double psi) noexcept nogil:
    """Whether the distribution is valid, and its bell lies within the range of exp."""
    cdef double product = chi * psi
    return (
        (chi >= 0) & (psi >= 0) & (product + lam * lam < 1e300)
        & ((product > 1e-200) | ((lam > 0.1) & (psi > 0)) | ((lam < -0.1) & (chi > 0)))
    )


cdef inline double slope(double a, double b, Exponentials e, double s) noexcept nogil:
    return a * (e.up_excess + s) + b * (s - e.down_excess)


cdef inline Outline outline(double lam, double chi, double psi) noexcept nogil:
    # Any points of contact give a valid hat. At these the decay is about 1, so most trials are accepted.
    cdef Outline o
    cdef double curvature = sqrt(lam * lam + chi * psi), spread = 1 / curvature, width = sqrt(2 * spread)
    cdef double twice_a = curvature + fabs(lam)
    o.a, o.b = 0.5 * twice_a, 0.5 * chi * psi / twice_a
    o.mode = (chi if lam < 0 else twice_a) / (twice_a if lam < 0 else psi)
    o.right = min(width, rough_log(2 + 2 * spread))
    o.left = min(width + fabs(lam) * spread * spread, rough_log(1 + 2 * o.b) - rough_log(o.b))
    return o


cdef inline Side touch(double a, double b, double s) noexcept nogil:
    """The right side of the hat; with a and b exchanged, the left."""
    cdef Exponentials e = exponentials(s)
    cdef double scale = 1 / slope(a, b, e, s)
    return Side(s - near_decay(a, b, e) * scale, scale)


cdef inline double hat_area(Side left, Side right) noexcept nogil:
    return (left.edge + left.scale) + (right.edge + right.scale)


cdef inline Proposal propose(Side left, Side right, double place, double drop) noexcept nogil:
    """From a uniform, which picks the part of the hat, and the log of another, which serves if that is a tail."""
    cdef double flat = place * hat_area(left, right) - left.scale - left.edge
    cdef double inside = min(max(flat, -left.edge), right.edge)
    cdef double scale = left.scale if flat < inside else -right.scale
    cdef double log_hat = 0 if flat == inside else drop
    return Proposal(inside + scale * log_hat, log_hat)


cdef inline double judge(double lam, double a, double b, double mode, double s, double log_height) noexcept nogil:
    """The draw at s if this height is under the bell, else -1."""
    cdef Exponentials e = exponentials(s)
    cdef double draw = mode * (e.down if lam < 0 else e.up)
    return draw if log_height < -near_decay(a, b, e) else -1


cdef cloned_void regular_draw(Rng* rng, double lam, double chi, double psi, double* out) noexcept nogil:
    cdef Outline o = outline(lam, chi, psi)
    cdef Side left = touch(o.b, o.a, o.left), right = touch(o.a, o.b, o.right)
    cdef Proposal proposal
    cdef double draw = -1, drop, log_height
    while draw == -1:
        drop = -exponential(rng)
        log_height = -exponential(rng)
        proposal = propose(left, right, uniform(rng), drop)
        draw = judge(lam, o.a, o.b, o.mode, proposal.s, proposal.log_hat + log_height)
    out[0] = draw


cdef double irregular_draw(Rng* rng, double lam, double chi, double psi) noexcept nogil:
    if not (0 <= chi < INFINITY and 0 <= psi < INFINITY and fabs(lam) < INFINITY):
        return NAN
    if (chi == 0 and lam <= 0) or (psi == 0 and lam >= 0):
        return NAN
    if chi * psi + lam * lam >= 1e300:  # narrower than the spacing of doubles
        return make_log_gig(lam, sqrt(chi), sqrt(psi)).mode
    if lam < 0:
        return 1 / irregular_draw(rng, -lam, psi, chi)
    # v = log(psi w / 2) has density exp(lam v - e^v - e^(floor - v)): a plateau, under e^-1000 from 7 beyond.
    cdef double floor = log(chi) + log(psi) - 2 * M_LN2, length = 14 - floor, v
    while True:
        if lam * length < 1e-17:
            v = 7 - uniform(rng) * length
        else:
            v = 7 + log1p(uniform(rng) * expm1(-lam * length)) / lam
        if exponential(rng) > exp(v) + (exp(floor - v) if chi > 0 else 0):
            return exp(v + M_LN2 - log(psi))


cdef inline double inverse_gaussian_ratio(Rng* rng, double omega) noexcept nogil:
    """GIG(-1/2, omega, omega), as one of the two roots of a chi-square (Michael, Schucany and Haas 1976)."""
    cdef double z = normal(rng), half = 0.5 * z * z / omega
    cdef double root = 1 + half + sqrt(half * (half + 2))
    return root if uniform(rng) * (1 + root) < 1 else 1 / root


cdef double gig(Rng* rng, double lam, double chi, double psi) noexcept nogil:
    cdef double product = chi * psi, omega, draw
    if not is_regular(lam, chi, psi):
        return irregular_draw(rng, lam, chi, psi)
    if product == 0 and (chi == 0 or psi == 0):
        draw = 2 * standard_gamma(rng, fabs(lam))
        return draw / psi if lam > 0 else chi / draw
    if fabs(lam) == 0.5 and product > 1e-200:
        omega = sqrt(product)
        draw = inverse_gaussian_ratio(rng, omega)
        return omega / (psi * draw) if lam > 0 else omega * draw / psi
    regular_draw(rng, lam, chi, psi, &draw)
    return draw


cdef struct Batch:
    double[BATCH] lam, chi, psi, place, drop, height, draw


cdef inline void try_batch(Batch* batch, int n) noexcept nogil:
    """One trial for each. A short loop for each stage lets the CPU overlap iterations, which one long loop does not."""
    cdef double[BATCH] a, b, mode, left, right, left_scale, right_scale, s
    cdef Outline o
    cdef Side side
    cdef Proposal proposal
    cdef int j
    for j in range(n):
        o = outline(batch.lam[j], batch.chi[j], batch.psi[j])
        a[j], b[j], mode[j], left[j], right[j] = o.a, o.b, o.mode, o.left, o.right
    for j in range(n):
        side = touch(b[j], a[j], left[j])
        left[j], left_scale[j] = side.edge, side.scale
    for j in range(n):
        side = touch(a[j], b[j], right[j])
        right[j], right_scale[j] = side.edge, side.scale
    for j in range(n):
        batch.drop[j], batch.height[j] = inline_log(batch.drop[j]), inline_log(batch.height[j])
    for j in range(n):
        proposal = propose(Side(left[j], left_scale[j]), Side(right[j], right_scale[j]), batch.place[j], batch.drop[j])
        s[j] = proposal.s
        batch.height[j] += proposal.log_hat
    for j in range(n):
        batch.draw[j] = judge(batch.lam[j], a[j], b[j], mode[j], s[j], batch.height[j])


cdef cloned_void fill_batches(
    Rng* rng, const double* lam, const double* chi, const double* psi, Py_ssize_t step, double* out, Py_ssize_t n
) noexcept nogil:
    """Rejected rows stay in the batch for another trial. `step` is the stride of lam and psi."""
    cdef Batch batch
    cdef Py_ssize_t[BATCH] rows
    cdef Py_ssize_t row = 0
    cdef int waiting = 0, kept, j
    cdef Rng local
    while row < n or waiting:
        while row < n and waiting < BATCH:
            batch.lam[waiting], batch.chi[waiting], batch.psi[waiting] = lam[row * step], chi[row], psi[row * step]
            rows[waiting] = row
            if is_regular(lam[row * step], chi[row], psi[row * step]):
                waiting += 1
            else:
                out[row] = irregular_draw(rng, lam[row * step], chi[row], psi[row * step])
            row += 1
        local = rng[0]
        for j in range(waiting):
            batch.place[j] = uniform(&local)
            batch.drop[j] = uniform(&local)
            batch.height[j] = uniform(&local)
        rng[0] = local
        try_batch(&batch, waiting)
        kept = 0
        for j in range(waiting):
            out[rows[j]], rows[kept] = batch.draw[j], rows[j]
            batch.lam[kept], batch.chi[kept], batch.psi[kept] = batch.lam[j], batch.chi[j], batch.psi[j]
            kept += batch.draw[j] == -1
        waiting = kept


cdef void fill_gig_each(
    Rng* rng, const double* lam, const double* chi, const double* psi, double* out, Py_ssize_t n
) noexcept nogil:
    fill_batches(rng, lam, chi, psi, 1, out, n)


cdef void fill_gig_rows(Rng* rng, double lam, const double* chi, double psi, double* out, Py_ssize_t n) noexcept nogil:
    fill_batches(rng, &lam, chi, &psi, 0, out, n)


cdef struct Strip:
    # A rectangle over the bell, as high as its end nearer the mode; all have one area (Ahrens 1993).
    # The share `inside` of it lies wholly under the bell. A tail has inside = 0 and an exponential hat.
    double start, stretch, inside, width


cdef int lay_strips(const Outline* o, double area, double direction, Strip* strips, int count) noexcept nogil:
    """Add the strips on one side of the mode. Returns their new number, or MAX_STRIPS if they do not fit."""
    cdef double s = 0, height = 1, lower, width, steepness = 0
    cdef Exponentials e
    while count < MAX_STRIPS:
        if height <= area * fabs(steepness):
            strips[count] = Strip(s, 1 / steepness, 0, direction * area / height)
            return count + 1
        width = direction * area / height
        e = exponentials(s + width)
        lower = inline_exp(-near_decay(o.a, o.b, e))
        if lower == 0:  # only where the bell ends in a cliff
            break
        strips[count] = Strip(s, width * height / lower, lower / height, width)
        s, height, count = s + width, lower, count + 1
        steepness = slope(o.a, o.b, e, s)
    return MAX_STRIPS


cdef double outside_squeeze(Rng* rng, const Outline* o, const Strip* strip, double level) noexcept nogil:
    """A point of the strip at this share of its height, or NaN if it is over the bell."""
    cdef double drop = 0, s
    if strip.inside > 0:
        s = strip.start + uniform(rng) * strip.width
    else:
        drop = exponential(rng)
        s = strip.start + drop * strip.stretch
        level *= strip.width / strip.stretch  # the tail's hat is smaller than a strip
    drop += near_decay(o.a, o.b, exponentials(strip.start)) - near_decay(o.a, o.b, exponentials(s))
    return s if level < exp(drop) else NAN


cdef cloned_void fill_from_strips(
    Rng* rng, const Outline* o, double sign, const Strip* strips, int count, double* out, Py_ssize_t n
) noexcept nogil:
    cdef double mode = o.mode, level
    cdef Py_ssize_t i = 0, first, end
    cdef const Strip* strip
    cdef Rng local = rng[0]
    while i < n:
        first, end = i, min(i + 512, n)
        while i < end:
            level = uniform(&local) * count
            strip = &strips[<int>level]
            level -= <int>level
            if level < strip.inside:
                out[i] = strip.start + level * strip.stretch
                i += 1
            else:
                rng[0] = local
                out[i] = outside_squeeze(rng, o, strip, level)
                local = rng[0]
                i += out[i] == out[i]
        for i in range(first, end):
            out[i] = mode * inline_exp(sign * out[i])
        i = end
    rng[0] = local


cdef void fill_gig(Rng* rng, double lam, double chi, double psi, double* out, Py_ssize_t n) noexcept nogil:
    cdef Strip[MAX_STRIPS] strips
    cdef Outline o
    cdef double area
    cdef int count = MAX_STRIPS
    cdef Py_ssize_t i
    if n >= STRIPS_REPAID and is_regular(lam, chi, psi):
        o = outline(lam, chi, psi)
        area = hat_area(touch(o.b, o.a, o.left), touch(o.a, o.b, o.right)) / N_STRIPS
        count = lay_strips(&o, area, -1, strips, lay_strips(&o, area, 1, strips, 0))
    if count < MAX_STRIPS:
        fill_from_strips(rng, &o, -1 if lam < 0 else 1, strips, count, out, n)
    else:
        for i in range(n):
            out[i] = chi
        fill_gig_rows(rng, lam, out, psi, out, n)
