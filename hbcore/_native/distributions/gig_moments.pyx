"""The normalising constant of the GIG distribution, its derivatives, and moments."""

from libc.float cimport DBL_MIN
from libc.math cimport INFINITY, M_LN2, exp, fabs, lgamma, log, pow, sqrt
from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free

from hbcore._native.base.chebyshev cimport (N_NODES, interpolate, piece_node, piece_of, place_in_piece,
                                            strided_polynomial)
from hbcore._native.base.elementary cimport inline_log
from hbcore._native.base.simd cimport cloned_void
from hbcore._native.distributions.bell cimport BellMoments, area, make_bell, moments, peak
from hbcore._native.distributions.bessel cimport log_kve

cdef enum:
    CONCENTRATED = 30  # from this a + b on, cumulants would cancel if they were formed from raw moments
    PADDED = 12        # N_DERIVATIVES, rounded up to whole vectors


cdef inline double log_ratio(double x, double y) noexcept nogil:
    return log(x / y) if DBL_MIN < x / y < INFINITY else log(x) - log(y)


cdef LogGig make_log_gig(double lam, double delta, double gamma) noexcept nogil:
    cdef LogGig gig
    cdef double shape = fabs(lam)
    gig.bell = make_bell(lam, delta * gamma)
    if shape <= gig.bell.omega:
        gig.mode, gig.log_mode = delta / gamma * exp(peak(&gig.bell)), log_ratio(delta, gamma) + peak(&gig.bell)
    elif lam > 0:
        gig.mode, gig.log_mode = 2 * gig.bell.a / gamma / gamma, log(2 * gig.bell.a) - 2 * log(gamma)
    else:
        gig.mode, gig.log_mode = delta / (2 * gig.bell.b) * delta, 2 * log(delta) - log(2 * gig.bell.b)
    if gig.bell.omega == 0 and shape < 10:
        gig.log_area = lgamma(shape) + shape * (1 - log(shape))
    else:
        gig.log_area = log(area(&gig.bell))
    return gig


cdef double centred_log(const LogGig* gig, double w) noexcept nogil:
    return log(w / gig.mode) if gig.mode > DBL_MIN and DBL_MIN < w / gig.mode < INFINITY else log(w) - gig.log_mode


cdef double log_scaled_mass(double lam, double delta, double gamma) noexcept nogil:
    """The log of the integral, plus delta gamma. Infinite if the integral diverges."""
    if delta * gamma != 0:
        return M_LN2 + lam * log_ratio(delta, gamma) + log_kve(lam, delta * gamma)
    if lam > 0:
        return lgamma(lam) + lam * (M_LN2 - 2 * log(gamma))
    if lam < 0:
        return lgamma(-lam) - lam * (M_LN2 - 2 * log(delta))
    return INFINITY


cdef double raw_moment(double lam, double delta, double gamma, double order) noexcept nogil:
    return exp(log_scaled_mass(lam + order, delta, gamma) - log_scaled_mass(lam, delta, gamma))


cdef double cumulant(double lam, double delta, double gamma, int order) noexcept nogil:
    """Of order 1 to 4. Infinite if the moment of that order is."""
    cdef LogGig gig = make_log_gig(lam, delta, gamma)
    cdef double[5] m  # of (w - origin) / unit
    cdef double origin = 0, unit = 1, variance
    cdef BellMoments about_mode
    cdef int k
    if gig.bell.a + gig.bell.b > CONCENTRATED:
        about_mode = moments(&gig.bell, 4)
        m[1], m[2], m[3], m[4] = about_mode.u, about_mode.uu, about_mode.uuu, about_mode.uuuu
        origin = unit = gig.mode
    else:
        for k in range(1, order + 1):
            m[k] = raw_moment(lam, delta, gamma, k)
    if order == 1 or m[order] == INFINITY:
        return origin + unit * m[order]
    variance = m[2] - m[1] * m[1]
    if order == 2:
        return variance * unit * unit
    if order == 3:
        return (m[3] - m[1] * (3 * variance + m[1] * m[1])) * pow(unit, 3)
    return (m[4] - m[1] * (4 * m[3] - m[1] * (6 * m[2] - 3 * m[1] * m[1])) - 3 * variance * variance) * pow(unit, 4)


cdef double mean_log(double lam, double delta, double gamma) noexcept nogil:
    cdef LogGig gig = make_log_gig(lam, delta, gamma)
    cdef double step = 1 if lam > 0 else -1
    if gig.bell.omega == 0 and fabs(lam) < 1:  # the recurrence of the digamma function shortens the long tail
        return mean_log(lam + step, delta, gamma) - 1 / lam
    return gig.log_mode + moments(&gig.bell, 0).s


cdef void unit_derivatives(double lam, double omega, double* out, int stride) noexcept nogil:
    """Where chi = psi = omega. They are the cumulants of (log w, -1 / 2w, -w / 2)."""
    cdef Bell bell = make_bell(lam, omega)
    cdef BellMoments m = moments(&bell, 2)
    cdef double log_mode = peak(&bell), up = -0.5 * exp(log_mode), down = 0.25 / up
    out[0] = lam * (log_mode - lam / (bell.a + bell.b + omega)) + log(m.area)
    out[stride] = log_mode + m.s
    out[2 * stride] = down * (1 + m.d)
    out[3 * stride] = up * (1 + m.u)
    out[4 * stride] = m.ss - m.s * m.s
    out[5 * stride] = down * (m.sd - m.s * m.d)
    out[6 * stride] = up * (m.su - m.s * m.u)
    out[7 * stride] = down * down * (m.dd - m.d * m.d)
    out[8 * stride] = 0.25 * (m.ud - m.u * m.d)
    out[9 * stride] = up * up * (m.uu - m.u * m.u)


cdef struct Piece:
    bint ready
    double[N_NODES][PADDED] powers


cdef void build_piece(Piece* piece, double lam, int64_t index) noexcept nogil:
    cdef double[N_DERIVATIVES][N_NODES] values
    cdef int j, k
    for j in range(N_NODES):
        unit_derivatives(lam, piece_node(index, j), &values[0][j], N_NODES)
    for k in range(N_DERIVATIVES):
        interpolate(values[k], values[k])
        for j in range(N_NODES):
            piece.powers[j][k] = values[k][j]
    piece.ready = True


cdef cloned_void evaluate_piece(const Piece* piece, double place, double* out) noexcept nogil:
    cdef double[PADDED] total
    cdef int k
    for k in range(PADDED):
        total[k] = strided_polynomial(&piece.powers[0][k], PADDED, place)
    for k in range(PADDED):
        out[k] = total[k]


cdef int fill_derivatives(double lam, const double* chi, double psi, double* out, Py_ssize_t n) noexcept nogil:
    """Write N_DERIVATIVES numbers for each chi, the first as in `log_scaled_mass`. Returns -1 if memory runs out.

    Every chi psi must be finite and at least 1e-140, so that the second derivatives are finite.
    """
    cdef double gamma = sqrt(psi), least = INFINITY, greatest = 0, delta, scale, inverse, log_scale
    cdef double[PADDED] unit
    cdef Piece* pieces = NULL
    cdef Piece* piece
    cdef Py_ssize_t i
    for i in range(n):
        least, greatest = min(least, chi[i]), max(greatest, chi[i])
    cdef int64_t first = piece_of(sqrt(least) * gamma), count = piece_of(sqrt(greatest) * gamma) - first + 1, slot
    if 0 < count * N_NODES < n:
        pieces = <Piece*>calloc(count, sizeof(Piece))
        if pieces == NULL:
            return -1
    for i in range(n):
        delta = sqrt(chi[i])
        slot = piece_of(delta * gamma) - first
        if pieces != NULL and 0 <= slot < count:
            piece = &pieces[slot]
            if not piece.ready:
                build_piece(piece, lam, first + slot)
            evaluate_piece(piece, place_in_piece(delta * gamma), unit)
        else:
            unit_derivatives(lam, delta * gamma, unit, 1)
        scale, inverse = delta / gamma, gamma / delta
        log_scale = inline_log(scale)
        out[0], out[1] = unit[0] + lam * log_scale, unit[1] + log_scale
        out[2], out[3] = unit[2] * inverse, unit[3] * scale
        out[4], out[5], out[6] = unit[4], unit[5] * inverse, unit[6] * scale
        out[7], out[8], out[9] = unit[7] * inverse * inverse, unit[8], unit[9] * scale * scale
        out += N_DERIVATIVES
    free(pieces)
    return 0
