"""The coordinates in which the GIG and GH densities are smooth enough to tabulate."""

from libc.math cimport M_PI, asinh, exp, expm1, fabs, log, pow, sinh, sqrt

from hbcore._native.base.chebyshev cimport N_NODES
from hbcore._native.base.elementary cimport Exponentials, exponentials
from hbcore._native.distributions.bell cimport decay, norm
from hbcore._native.distributions.bessel cimport BesselTable, reset_table
from hbcore._native.distributions.gh cimport Hyperbola, fill_gh_log_density, make_hyperbola
from hbcore._native.distributions.gig_moments cimport LogGig, centred_log, make_log_gig


cdef class GIGTails(Tails):
    """t = log(x / mode)."""

    cdef LogGig gig

    cdef void log_densities(self, const double* t, double* out) noexcept:
        cdef int k
        for k in range(N_NODES):
            out[k] = -decay(&self.gig.bell, t[k]) - self.gig.log_area

    cdef double coordinate(self, double x) noexcept:
        return centred_log(&self.gig, x)

    cdef double position(self, double t) noexcept:
        if fabs(t) < 700 and fabs(self.gig.log_mode) < 700:
            return self.gig.mode * exp(t)
        return exp(self.gig.log_mode + t)


cdef inline double log_spread(const LogGig* gig) noexcept:
    """About the standard deviation of log w, but at most 1."""
    return 1 / sqrt(1 + gig.bell.a + gig.bell.b)


cdef Tails gig_tails(double lam, double chi, double psi):
    cdef GIGTails tails = GIGTails.__new__(GIGTails)
    tails.gig = make_log_gig(lam, sqrt(chi), sqrt(psi))
    tails.width, tails.limit = log_spread(&tails.gig), 1600
    return tails


cdef class GHTails(Tails):
    """x = mu + delta sinh(t), which takes the branch points at mu ± i delta away from the real line."""

    cdef Hyperbola shape
    cdef BesselTable table
    cdef double mu, core

    cdef void log_densities(self, const double* t, double* out) noexcept:
        cdef double[N_NODES] stretch
        cdef Exponentials e
        cdef int k
        for k in range(N_NODES):
            e = exponentials(t[k])
            out[k] = self.shape.delta * (t[k] + 0.5 * (e.up_excess - e.down_excess))
            stretch[k] = self.shape.delta * 0.5 * (e.up + e.down)
        # A wide panel would use few points from each piece of the table.
        fill_gh_log_density(&self.shape, &self.table if t[N_NODES - 1] - t[0] < 1 else NULL, out, NULL, out, N_NODES)
        for k in range(N_NODES):
            out[k] += log(stretch[k])
            if self.core > 0:
                out[k] = log(exp(out[k]) + self.core * exp(-0.5 * t[k] * t[k])) if fabs(t[k]) < 40 else out[k]

    cdef double coordinate(self, double x) noexcept:
        return asinh((x - self.mu) / self.shape.delta)

    cdef double position(self, double t) noexcept:
        return self.mu + self.shape.delta * sinh(t)


cdef Tails gh_tails(double lam, double chi, double psi, double mu, double beta):
    cdef GHTails tails = GHTails.__new__(GHTails)
    cdef double delta = sqrt(chi), gamma = sqrt(psi), least, removed
    cdef LogGig mixing = make_log_gig(lam, delta, gamma)
    cdef Hyperbola* shape = &tails.shape
    shape[0] = make_hyperbola(lam, delta, gamma, beta, 1)
    if lam > 0:
        # Round off the cusp of the variance-gamma distribution at a scale that holds a mass of 1e-17. Where no double
        # is that small, the mass that this removes is put back as a bump around t = 0, which is within 1e-280 of mu.
        least = max(max(pow(1e-17, 1 / min(1.0, 2 * lam)), 1e-290) / shape.alpha, 1e-305)
        if delta < least:
            shape.delta = least
            if lam < 0.04:
                removed = -expm1(shape.constant - make_hyperbola(lam, least, gamma, beta, 1).constant)
                tails.core = removed / sqrt(2 * M_PI)
    reset_table(&tails.table, shape.nu, shape.nu)
    cdef double bulk = beta * mixing.mode, spread = norm(sqrt(mixing.mode), bulk * log_spread(&mixing))
    tails.mu, tails.centre = mu, asinh(bulk / shape.delta)
    tails.width = min(1.0, spread / norm(shape.delta, bulk))
    tails.limit = min(700.0, 700 - log(shape.delta * max(shape.alpha, 1.0)))
    tails.magnitude = fabs(shape.constant) + fabs(shape.table_constant) + fabs(log(shape.delta)) * (1 + fabs(shape.nu))
    return tails
