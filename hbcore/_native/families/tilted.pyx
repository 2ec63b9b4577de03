"""The tilted moments of a normal mixture's items, each known only through a normal cavity: one integral over w each.

The rule is the trapezoid in t = log w, on a grid of the item's own. The density of t is proportional to
exp(lam t - (chi / w + psi w) / 2). Student's t is closed given the item, so under a narrow cavity a few Gauss-Hermite
nodes over the item serve instead.
"""

from libc.math cimport INFINITY, M_PI, M_SQRT2, ceil, fabs, lgamma, log, log1p, sqrt

from hbcore._native.base.elementary cimport Exponentials, exponentials, inline_exp, inline_log
from hbcore._native.base.simd cimport cloned_void, dot
from hbcore._native.distributions.gig_moments cimport mean_log
from hbcore._native.distributions.mixing cimport log_constant_of, log_kernel, psi_given
from hbcore._native.families.mixture cimport STUDENT_T, Mixture

from numpy.polynomial.hermite_e import hermegauss

cdef enum:
    N_RULES = 3
    MOST_NODES = 512
    DROP = 15  # of the log-density, at the ends of a grid

# Gauss-Hermite rules of 8, 12 and 16 nodes. Each is good to 1e-5 up to these values of the cavity's variance times
# (df + 3) / df, and of its sd times the density's score.
cdef double[N_RULES] WIDEST = [0.15, 0.3, 0.5]
cdef double[N_RULES] STEEPEST = [0.8, 1.3, 1.8]
cdef double[N_RULES][16] HERMITE_NODES, HERMITE_WEIGHTS
for rule in range(N_RULES):
    for place, (node, weight) in enumerate(zip(*hermegauss(8 + 4 * rule))):
        HERMITE_NODES[rule][place], HERMITE_WEIGHTS[rule][place] = node, weight / sqrt(2 * M_PI)


cdef inline double end_of(double lam, double chi, double psi, double drop, double side) noexcept nogil:
    """A t on one side of the mode, where the log-density has fallen by at least `drop`."""
    cdef double root = sqrt(lam * lam + chi * psi)
    cdef double mode = (lam + root) / psi if lam > 0 else chi / (root - lam)
    cdef double steep = 0.5 * psi * mode + 1e-100, gentle = 0.5 * chi / mode + 1e-100
    if side < 0:
        steep, gentle = gentle, steep
    steep, gentle = drop / steep, drop / gentle
    return log(mode) + side * min(log(1 + steep + sqrt(2 * steep)), gentle + sqrt(2 * gentle))


cdef inline int divide(double low, double high, double curvature, double* first, double* step) noexcept nogil:
    """Finely enough for a peak with this curvature. Returns the number of nodes."""
    cdef double count = 4 * ceil(0.25 * (high - low) * sqrt(0.8 * curvature + 1.8) + 0.25)  # whole vectors
    count = count if 2 < count < MOST_NODES else MOST_NODES
    first[0], step[0] = low, (high - low) / (count - 1)
    return <int>count


cdef inline double normalise(double* p, const double* factors, int n, double step) noexcept nogil:
    """Turn exp(p) sqrt(factors) into probabilities, and return the log of its integral."""
    cdef double top = -INFINITY, total = 0
    cdef int j
    for j in range(0, n, 4):
        top = max(top, max(max(p[j], p[j + 1]), max(p[j + 2], p[j + 3])))
    for j in range(n):
        p[j] = inline_exp(p[j] - top) * sqrt(factors[j])
    for j in range(0, n, 4):
        total += (p[j] + p[j + 1]) + (p[j + 2] + p[j + 3])
    top, total = top + log(total * step), 1 / total
    for j in range(n):
        p[j] *= total
    return top


cdef inline int lay_grid(const Natural* gig, double r, double v, double* first, double* step) noexcept nogil:
    """It spans w's range given any likely value of the item. A wide cavity can move w little from its prior."""
    cdef double lam = gig.lam - 0.5, psi = psi_given(gig[0]), size = fabs(r + gig.skew)
    cdef double fall = 2 * sqrt(psi) * size + (fabs(lam) + 1) * log1p(size * size / (gig.chi + 1e-6))
    cdef double least = max(size - sqrt(2 * v * (DROP + fall)), 0), most = max(size, fabs(gig.skew)) + 3 * sqrt(v)
    cdef double low = end_of(lam, gig.chi + least * least, psi, DROP, -1)
    cdef double high = end_of(lam, gig.chi + most * most, psi, DROP, 1), drop
    if v > 1e-3:
        drop = DROP + 0.5 * (r * r + 1 + gig.skew * gig.skew) / v if v > 1 else DROP + fall - 0.5 * log(v)
        if v > 1 or least == 0:
            low = max(low, end_of(gig.lam, gig.chi, gig.psi, drop, -1))
        if v > 1:
            high = min(high, end_of(gig.lam, gig.chi, gig.psi, drop, 1))
    cdef double curvature = sqrt(lam * lam + gig.chi * gig.psi + size * size * psi / (1 + v))
    curvature += gig.skew * gig.skew * (1 + size) / (1 + v)
    return divide(low, high, curvature, first, step)


cdef cloned_void integrate_item(const Natural* gig, double r, double v, Item* item) noexcept nogil:
    """In units of the mixture's scale."""
    cdef double[MOST_NODES] t, w, inverse, precision, z, p, work
    cdef double first, step, gap, spread, shrunk
    cdef Natural own = gig[0]
    cdef double skew = gig.skew
    cdef int n = lay_grid(gig, r, v, &first, &step), j
    cdef Exponentials e
    for j in range(n):
        t[j] = first + step * j
        e = exponentials(t[j])
        w[j], inverse[j], precision[j] = e.up, e.down, 1 / (v + e.up)
        gap = r - skew * (e.up - 1)
        z[j] = gap * precision[j]
        p[j] = log_kernel(own, t[j], e.up, e.down) - 0.5 * gap * z[j]
    item.log_mass = normalise(p, precision, n, step)
    item.log_w, item.inverse, item.w, item.score = dot(p, t, n), dot(p, inverse, n), dot(p, w, n), dot(p, z, n)
    for j in range(n):
        work[j] = (z[j] - item.score) * (z[j] - item.score)
        w[j] *= p[j]
        t[j] = z[j] * z[j]
    spread, shrunk, gap = dot(p, work, n), dot(w, precision, n), dot(w, z, n)
    item.curvature, item.rest = dot(p, precision, n) - spread, shrunk + v * spread
    item.mean, item.by_skew = gap + skew * (item.w - 1), gap - item.score
    item.by_scale = skew * item.by_skew + dot(w, t, n) - shrunk


cdef cloned_void integrate_student(const Natural* gig, double r, double v, int rule, Item* item) noexcept nogil:
    """Given the item e, 1 / w is Gamma(shape, q / 2), where q = chi + e^2."""
    cdef double[16] e, q, logs, inverse, p
    cdef double shape = 0.5 - gig.lam, sd = sqrt(v), centre = gig.chi + r * r, unit = 1 / centre
    cdef double log_centre = inline_log(0.5 * centre)
    cdef int n = 8 + 4 * rule, j
    for j in range(n):
        e[j] = r + sd * HERMITE_NODES[rule][j]
        q[j] = gig.chi + e[j] * e[j]
        logs[j], inverse[j] = inline_log(q[j] * unit), 2 * shape / q[j]
    for j in range(n):
        p[j] = inline_exp(-shape * logs[j]) * HERMITE_WEIGHTS[rule][j]
        e[j] *= inverse[j]  # the score
    cdef double total = 0
    for j in range(0, n, 4):
        total += (p[j] + p[j + 1]) + (p[j + 2] + p[j + 3])
    item.log_mass, total = gig.log_gamma - shape * log_centre + inline_log(total), 1 / total
    item.log_w = log_centre + total * dot(p, logs, n) - gig.digamma
    item.inverse, item.w = total * dot(p, inverse, n), total * dot(p, q, n) / (2 * shape - 2)
    item.score = total * dot(p, e, n)
    for j in range(n):
        p[j] *= e[j]
    item.curvature = item.inverse - (1 + 1 / shape) * total * dot(p, e, n) + item.score * item.score
    item.rest, item.mean = 1 - v * item.curvature, r - v * item.score
    item.by_scale, item.by_skew = 2 * shape - 1 - gig.chi * item.inverse, 0


cdef inline int hermite_rule(const Natural* gig, double r, double v) noexcept nogil:
    """The smallest that is accurate, or N_RULES."""
    cdef double power = 1 - 2 * gig.lam, q = gig.chi + r * r
    cdef int rule = 0 if gig.psi == 0 and q < 1e100 else N_RULES
    while rule < N_RULES and not (v * (power + 2) < WIDEST[rule] * gig.chi
                                  and v * (power * r) ** 2 < (STEEPEST[rule] * q) ** 2):
        rule += 1
    return rule


cdef cloned_void integrate_vector(const Natural* gig, const double* r, const double* v, Py_ssize_t k,
                                  Item* item, double* scores, double* by_covariance) noexcept nogil:
    """For a symmetric mixture, and a cavity given along its axes."""
    cdef double[MOST_NODES] t, w, inverse, p, ones, by_scale, excess, trace
    cdef double first, step, drop = DROP, far = 0, near = 0, precision, square
    cdef Py_ssize_t a, b
    cdef Exponentials e
    for a in range(k):
        square = r[a] * r[a]
        drop, far, near = drop + 0.5 * log1p(1 / v[a]), far + square * (square > v[a]), near + square / (1 + v[a])
    cdef int j, n = divide(end_of(gig.lam, gig.chi, gig.psi, drop, -1),
                           end_of(gig.lam, gig.chi + far, gig.psi, DROP, 1),
                           sqrt((fabs(gig.lam) + 0.5 * k) ** 2 + near * gig.psi), &first, &step)
    for j in range(n):
        t[j] = first + step * j
        e = exponentials(t[j])
        w[j], inverse[j], ones[j], by_scale[j], excess[j], trace[j] = e.up, e.down, 1, 0, 0, 0
        p[j] = log_kernel(gig[0], t[j], e.up, e.down)
    for a in range(k):
        for j in range(n):
            precision = 1 / (v[a] + w[j])
            square = r[a] * r[a] * precision
            p[j] -= 0.5 * (square + inline_log(v[a] + w[j]))
            by_scale[j] += w[j] * precision * (square - 1)
            excess[j] += v[a] * precision * (square - 1)
            trace[j] += precision
    item.log_mass = normalise(p, ones, n, step)
    item.log_w, item.inverse, item.w = dot(p, t, n), dot(p, inverse, n), dot(p, w, n)
    item.by_scale, item.rest = dot(p, by_scale, n), dot(p, excess, n)
    if scores != NULL:
        for a in range(k):
            for j in range(n):
                t[j] = p[j] / (v[a] + w[j])
                excess[j] = t[j] * w[j]
            scores[a] = r[a] * dot(t, ones, n)
            for b in range(a + 1):
                for j in range(n):
                    inverse[j] = 1 / (v[b] + w[j])
                by_covariance[a * k + b] = by_covariance[b * k + a] = r[a] * r[b] * dot(excess, inverse, n)
            by_covariance[a * k + a] -= dot(excess, ones, n)
    for j in range(n):
        trace[j] *= p[j]
        w[j] *= trace[j]
    item.curvature = dot(trace, ones, n) / dot(w, ones, n)


cdef void tilt(const Natural* gig, const double* r, const double* v, Py_ssize_t k, Item* item, double* scores,
               double* by_covariance) noexcept nogil:
    """One item. Unless `scores` is NULL, also the slopes of log Z by minus r, and twice those by the covariance."""
    if k > 1:
        item.by_skew = 0
        integrate_vector(gig, r, v, k, item, scores, by_covariance)
        return
    cdef int rule = hermite_rule(gig, r[0], v[0])
    if rule < N_RULES:
        integrate_student(gig, r[0], v[0], rule, item)
    else:
        integrate_item(gig, r[0], v[0], item)
    if scores != NULL:
        scores[0], by_covariance[0] = item.score, item.by_scale


cdef Natural natural_of(Mixture mixture) noexcept nogil:
    cdef Natural gig = mixture.gig
    gig.log_constant, gig.chi = log_constant_of(gig), max(gig.chi, 1e-30)
    if mixture.kind == STUDENT_T:
        gig.log_gamma, gig.digamma = lgamma(0.5 - gig.lam), mean_log(0.5 - gig.lam, 0, M_SQRT2)
    return gig
