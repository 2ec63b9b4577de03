"""The posterior of a GH distribution in d dimensions, by data augmentation.

Here x given w is N(mu + skew w, w cov), and w ~ GIG(lam, 2b, 2a) has its typical value, the mode of log w, at 1.
Given w the parameters lam and omega could hardly move, so a step first draws a block with w integrated out.
Then come w, (mu, skew) and the shape of cov, each given the rest.
"""

from libc.math cimport INFINITY, asinh, cosh, exp, fabs, isfinite, log, sinh, sqrt
from libc.string cimport memcpy, memset

from hbcore._native.distributions cimport densities
from hbcore._native.linalg cimport dense
from hbcore._native.base.arena cimport Arena
from hbcore._native.base.rng cimport Stream, exponential, fill_normal, standard_gamma
from hbcore._native.base.simd cimport axpy, dot
from hbcore._native.distributions.bell cimport Bell, make_bell, norm
from hbcore._native.distributions.bessel cimport TABLE_REPAID, BesselTable, reset_table
from hbcore._native.distributions.canonical cimport draw_canonical
from hbcore._native.distributions.densities cimport N_PARAMETERS
from hbcore._native.distributions.gh cimport Hyperbola, fill_gh_log_density, make_hyperbola
from hbcore._native.distributions.gig cimport fill_gig_rows
from hbcore._native.distributions.gig_moments cimport mean_log
from hbcore._native.mcmc.checkpoint cimport Checkpoint
from hbcore._native.mcmc.elliptical cimport Elliptical
from hbcore._native.mcmc.sampler cimport Sampler
from hbcore._native.mcmc.target cimport Target

cdef enum:
    CHUNK = 256


cdef struct Row:
    # A whitened x - mu: its components along the axis and along the rest of skew, and the remaining squared length.
    double first, second, rest


cdef class Block(Target):
    """The density, with w integrated out, of size = det(cov)^(1/d), lam, omega, and of mu and skew along one axis.

    The coordinates are those that the data determine separately. With g the geometric mean of w, they are log(size g),
    mu + skew g, skew g, and lam and omega mapped to the line. Those that the family fixes are left out.
    """

    cdef Py_ssize_t n, d
    cdef int at_skew, at_lam, at_omega  # places among the coordinates, or 0
    cdef int lam_sign                   # the sign that the family requires of lam, or 0
    cdef int lam_density, omega_density
    cdef const double* lam_prior
    cdef const double* omega_prior
    cdef double cov_df, least_chi

    # Given by the other parameters. Lengths are whitened by cov / size.
    cdef Row* rows
    cdef double trace                   # of the prior scale of cov, whitened
    cdef double axis_length, mu_before, skew_before, skew_first, skew_second
    cdef double[2] prior_slope, prior_curvature  # of the log priors of mu and skew, along the axis

    # At the latest point evaluated.
    cdef Bell bell
    cdef double size, typical, mu, skew
    cdef BesselTable table

    cdef double log_density(self, const double* x) noexcept nogil:
        cdef double lam = self.bell.lam, omega = 0, value = 0, least_size = 0, change
        if self.at_lam:
            lam = self.lam_sign * exp(x[self.at_lam]) if self.lam_sign else sinh(x[self.at_lam])
            value += densities.log_density(self.lam_density, lam, self.lam_prior)
            value += x[self.at_lam] if self.lam_sign else log(cosh(x[self.at_lam]))
        if self.at_omega:
            omega = exp(x[self.at_omega])
            value += densities.log_density(self.omega_density, omega, self.omega_prior) + x[self.at_omega]
        if not (value > -INFINITY and fabs(lam) < 1e8):
            return -INFINITY
        self.bell = make_bell(lam, omega)
        self.typical = exp(mean_log(lam, sqrt(2 * self.bell.b), sqrt(2 * self.bell.a)))

        if self.least_chi > 0 and 2 * lam < self.d + 1:  # a smaller size would allow a spike on tied values
            least_size = self.least_chi / (2 * self.bell.b)
        self.size = least_size + exp(x[0]) / self.typical
        value += x[0] - log(self.typical)
        value -= (0.5 * self.d * self.cov_df + 1) * log(self.size) + 0.5 * self.trace / self.size

        self.mu = x[1]
        if self.at_skew:
            self.mu, self.skew = x[1] - x[self.at_skew], x[self.at_skew] / self.typical
            change = self.skew - self.skew_before
            value += change * (self.prior_slope[1] - 0.5 * self.prior_curvature[1] * change) - log(self.typical)
        change = self.mu - self.mu_before
        value += change * (self.prior_slope[0] - 0.5 * self.prior_curvature[0] * change)
        return value + self.log_likelihood() if isfinite(value) else -INFINITY

    cdef double drift(self) noexcept nogil:
        """The whitened skew along the axis."""
        return self.skew_first + (self.skew - self.skew_before) * self.axis_length

    cdef double shift(self) noexcept nogil:
        return (self.mu - self.mu_before) * self.axis_length

    cdef double log_likelihood(self) noexcept nogil:
        cdef double length = norm(self.drift(), self.skew_second), shift = self.shift(), total = 0, first, turned
        cdef double cosine = self.drift() / length if length > 0 else 1
        cdef double sine = self.skew_second / length if length > 0 else 0
        # Multiplying w by the size and dividing cov by it leaves the distribution of x unchanged.
        cdef double delta = sqrt(2 * self.bell.b * self.size), gamma = sqrt(2 * self.bell.a / self.size)
        cdef Hyperbola h = make_hyperbola(self.bell.lam, delta, gamma, length / self.size, self.d)
        cdef BesselTable* table = &self.table if self.n >= TABLE_REPAID else NULL
        cdef double[CHUNK] along, across
        cdef Py_ssize_t done = 0, count, i
        cdef const Row* row = self.rows
        reset_table(&self.table, h.nu, h.nu)
        while done < self.n:
            count = min(<Py_ssize_t>CHUNK, self.n - done)
            for i in range(count):
                first = row.first - shift
                along[i], turned = cosine * first + sine * row.second, cosine * row.second - sine * first
                across[i] = row.rest + turned * turned
                row += 1
            fill_gh_log_density(&h, table, along, across, along, count)
            for i in range(count):
                total += along[i]
            done += count
        return total


cdef inline double normalise(double* x, Py_ssize_t d) noexcept nogil:
    """Scale x to length 1, unless it is zero. Returns its former length."""
    cdef double length = sqrt(dot(x, x, d))
    cdef Py_ssize_t j
    for j in range(d):
        x[j] = x[j] / length if length > 0 else 0
    return length


cdef inline double remove_component(double* x, const double* unit, Py_ssize_t d) noexcept nogil:
    cdef double component = dot(x, unit, d)
    axpy(-component, unit, x, d)
    return component


cdef class GHSampler(Sampler):
    cdef Arena arena
    cdef Block block
    cdef Elliptical kernel
    cdef Py_ssize_t n, d, k          # k: the length of mu and, unless the distribution is symmetric, skew
    cdef const double* x             # centred rows
    cdef const double* centre
    cdef const double* prior_mean    # of (mu, skew)
    cdef const double* prior_precision
    cdef const double* prior_root    # transposed Cholesky factor of cov's prior scale
    cdef const double* axis          # the direction in which the data are skewed
    cdef const double* dual          # dual . axis = 1
    cdef double* location            # mu, then skew
    cdef double* root                # Cholesky factor of cov / size
    cdef double* w
    cdef double* rows
    cdef double* work

    def __init__(self, Stream stream, setup):
        cdef Py_ssize_t n, d
        cdef Block block = Block()
        cdef Arena arena = Arena()
        n, d = setup.x.shape
        Sampler.__init__(self, stream, 4 + 2 * d + d * d * setup.multivariate, n)
        self.arena, self.block, self.n, self.d, self.k = arena, block, n, d, d if setup.symmetric else 2 * d
        self.x, self.centre = arena.hold_doubles(setup.x, n * d), arena.hold_doubles(setup.centre, d)
        self.prior_mean = arena.hold_doubles(setup.prior_mean, 2 * d)
        self.prior_precision = arena.hold_doubles(setup.prior_precision, 2 * d)
        self.prior_root = arena.hold_doubles(setup.prior_root.T, d * d)
        self.root = arena.hold_doubles(setup.root.copy(), d * d)
        self.location, self.w = arena.doubles(2 * d), arena.doubles(n)
        self.rows, self.work = arena.doubles(n * d), arena.doubles(5 * d * d + 4 * d)
        self.axis, self.dual = arena.hold_doubles(setup.axis, d), arena.hold_doubles(setup.dual, d)

        block.n, block.d, block.cancelled = n, d, &self.cancelled
        block.rows = <Row*>arena.zeros(n * sizeof(Row))
        block.lam_sign, block.cov_df, block.least_chi = setup.lam_sign, setup.cov_df, setup.least_chi
        block.bell.lam = setup.lam
        start = [log(setup.size), 0]
        if not setup.symmetric:
            block.at_skew = len(start)
            start.append(0)
        if setup.lam_prior is not None:
            block.at_lam, (block.lam_density, parameters) = len(start), setup.lam_prior._native()
            block.lam_prior = arena.hold_doubles(parameters, N_PARAMETERS)
            start.append(log(fabs(setup.lam)) if block.lam_sign else asinh(setup.lam))
        if setup.omega_prior is not None:
            block.at_omega, (block.omega_density, parameters) = len(start), setup.omega_prior._native()
            block.omega_prior = arena.hold_doubles(parameters, N_PARAMETERS)
            start.append(log(setup.omega))
        self.kernel = Elliptical(len(start))
        for i, value in enumerate(start):
            self.kernel.x[<int>i] = value

    def start_at(self, double lam, double chi, double psi, mu, beta, root):
        """A draw as `record` writes it, with the Cholesky factor of its dispersion."""
        cdef Bell bell = make_bell(lam, sqrt(chi * psi))
        cdef double size = chi / (2 * bell.b) if chi else 2 * bell.a / psi
        cdef double least_size = self.block.least_chi / (2 * bell.b) if chi and 2 * lam < self.d + 1 else 0
        cdef Py_ssize_t d = self.d, i
        self.block.typical = exp(mean_log(lam, sqrt(2 * bell.b), sqrt(2 * bell.a)))
        self.kernel.x[0] = log(max(size - least_size, 0.01 * size) * self.block.typical)
        if self.block.at_lam:
            self.kernel.x[self.block.at_lam] = log(fabs(lam)) if self.block.lam_sign else asinh(lam)
        if self.block.at_omega:
            self.kernel.x[self.block.at_omega] = log(bell.omega)
        for i in range(d):
            self.location[i], self.location[d + i] = mu[i] - self.centre[i], beta[i] * size
        memcpy(self.root, self.arena.hold_doubles(root, d * d), d * d * sizeof(double))

    cdef void load_block(self) noexcept nogil:
        """Tell the block what the other steps have drawn."""
        cdef Py_ssize_t n = self.n, d = self.d, i, j
        cdef double* first = self.work
        cdef double* second = first + d
        cdef double* row
        cdef double weight, slope, curvature
        cdef Row* out = self.block.rows
        memcpy(self.work, self.prior_root, d * d * sizeof(double))
        dense.solve_lower(self.root, d, self.work, d)
        self.block.trace = dot(self.work, self.work, d * d)

        memcpy(first, self.axis, d * sizeof(double))
        memcpy(second, self.location + d, d * sizeof(double))
        dense.solve_lower(self.root, d, self.work, 2)
        self.block.axis_length = normalise(first, d)
        self.block.skew_first = remove_component(second, first, d)
        self.block.skew_second = normalise(second, d)
        for i in range(n):
            for j in range(d):
                self.rows[i * d + j] = self.x[i * d + j] - self.location[j]
        dense.solve_lower(self.root, d, self.rows, n)
        for i in range(n):
            row = self.rows + i * d
            out[i].first = remove_component(row, first, d)
            out[i].second = remove_component(row, second, d)
            out[i].rest = dot(row, row, d)

        for i in range(2):
            slope = curvature = 0
            for j in range(d):
                weight = self.prior_precision[i * d + j] * self.axis[j]
                slope += weight * (self.prior_mean[i * d + j] - self.location[i * d + j])
                curvature += weight * self.axis[j]
            self.block.prior_slope[i], self.block.prior_curvature[i] = slope, curvature
        self.block.mu_before = dot(self.dual, self.location, d)
        self.block.skew_before = dot(self.dual, self.location + d, d)
        self.kernel.x[1] = self.block.mu_before + self.block.skew_before * self.block.typical
        if self.block.at_skew:
            self.kernel.x[self.block.at_skew] = self.block.skew_before * self.block.typical

    cdef void draw_mixing(self) noexcept nogil:
        cdef double inverse = 1 / self.block.size, chi = 2 * self.block.bell.b, shift = self.block.shift()
        cdef double psi = 2 * self.block.bell.a + (self.block.drift() ** 2 + self.block.skew_second ** 2) * inverse
        cdef const Row* rows = self.block.rows
        cdef Py_ssize_t i
        for i in range(self.n):
            self.w[i] = chi + ((rows[i].first - shift) ** 2 + rows[i].second ** 2 + rows[i].rest) * inverse
        fill_gig_rows(self.rng, self.block.bell.lam - 0.5 * self.d, self.w, psi, self.w, self.n)

    cdef void draw_location(self) noexcept nogil:
        """A regression of x on (1, w), with weights 1 / w."""
        cdef Py_ssize_t d = self.d, k = self.k, i, j
        cdef double* inverse = self.work
        cdef double* precision = inverse + d * d
        cdef double* sums = precision + 4 * d * d
        cdef double* draw = sums + 2 * d
        cdef double[3] gram = [0, self.n, 0]
        memset(sums, 0, 2 * d * sizeof(double))
        for i in range(self.n):
            gram[0] += 1 / self.w[i]
            gram[2] += self.w[i]
            axpy(1 / self.w[i], self.x + i * d, sums, d)
            axpy(1, self.x + i * d, sums + d, d)
        self.invert_shape(inverse)
        for i in range(k):
            for j in range(i + 1):
                precision[i * k + j] = gram[i // d + j // d] * inverse[i % d * d + j % d] / self.block.size
            precision[i * k + i] += self.prior_precision[i]
            draw[i] = dot(inverse + i % d * d, sums + i // d * d, d) / self.block.size
            draw[i] += self.prior_precision[i] * self.prior_mean[i]
        # The precision depends on w and cov alone, so staying put is a valid move.
        if draw_canonical(self.rng, precision, draw, k):
            memcpy(self.location, draw, k * sizeof(double))

    cdef void draw_shape(self) noexcept nogil:
        """Update cov / size, by a Metropolis step that proposes the shape of the conjugate inverse Wishart draw."""
        cdef Py_ssize_t d = self.d, i, j
        cdef double* scatter = self.work
        cdef double* bartlett = scatter + d * d
        cdef double* cov = bartlett + d * d
        cdef const double* mu = self.location
        cdef double df = self.block.cov_df + self.n, weight, log_size = 0, before, after = 0
        for i in range(self.n):
            weight = 1 / sqrt(self.w[i])
            for j in range(d):
                self.rows[i * d + j] = weight * (self.x[i * d + j] - mu[j] - mu[d + j] * self.w[i])
        dense.multiply(self.prior_root, True, self.prior_root, False, d, scatter)
        dense.add_inner_product(self.rows, self.rows, self.n, d, scatter)
        dense.mirror(scatter, d)
        self.invert_shape(cov)
        before = dot(scatter, cov, d * d)
        if not dense.cholesky(scatter, d):
            return
        for i in range(d):
            memset(scatter + i * d + i + 1, 0, (d - i - 1) * sizeof(double))
            fill_normal(self.rng, bartlett + i * d, i)
            bartlett[i * d + i] = sqrt(2 * standard_gamma(self.rng, 0.5 * (df - i)))
            after += dot(bartlett + i * d, bartlett + i * d, i + 1)
        dense.solve_lower(bartlett, d, scatter, d)
        dense.multiply(scatter, False, scatter, True, d, cov)
        if not dense.cholesky(cov, d):
            return
        for i in range(d):
            log_size += 2 * log(cov[i * d + i]) / d
        after *= exp(log_size)
        # With t = tr(scatter shape^-1), the target is exp(-t / 2 size) and the proposal t^(-df d / 2).
        if 2 * exponential(self.rng) > (after - before) / self.block.size - df * d * log(after / before):
            for i in range(d):
                for j in range(i + 1):
                    self.root[i * d + j] = cov[i * d + j] * exp(-0.5 * log_size)

    cdef void invert_shape(self, double* out) noexcept nogil:
        memcpy(out, self.root, self.d * self.d * sizeof(double))
        dense.invert_from_cholesky(out, self.d)
        dense.mirror(out, self.d)

    cdef int step(self, Py_ssize_t iteration, Py_ssize_t warmup) except -1 nogil:
        self.load_block()
        # The second search starts from where the other parameters have settled.
        if iteration in (0, warmup // 10) and not self.kernel.find_mode(self.block) and not self.cancelled:
            raise ValueError("the posterior density is zero at the starting values; check the priors' supports")
        self.kernel.move(self.block, self.rng, True, iteration < warmup)
        if self.cancelled:
            return 0
        if iteration < warmup:
            self.kernel.adapt(iteration, warmup)
        axpy(self.block.mu - self.block.mu_before, self.axis, self.location, self.d)
        axpy(self.block.skew - self.block.skew_before, self.axis, self.location + self.d, self.d)
        self.draw_mixing()
        self.draw_location()
        if self.d > 1:
            self.draw_shape()
        return 0

    cdef void record(self, double* parameters, double* latent) noexcept nogil:
        """lam, chi, psi, omega, mu, beta and the dispersion, which has determinant 1; and w on that scale."""
        cdef double size = self.block.size
        cdef Bell bell = self.block.bell
        cdef Py_ssize_t d = self.d, i
        parameters[0], parameters[1], parameters[2] = bell.lam, 2 * bell.b * size, 2 * bell.a / size
        parameters[3] = bell.omega
        for i in range(d):
            parameters[4 + i], parameters[4 + d + i] = self.centre[i] + self.location[i], self.location[d + i] / size
        if self.n_parameters > 4 + 2 * d:
            dense.multiply(self.root, False, self.root, True, d, parameters + 4 + 2 * d)
        for i in range(self.n):
            latent[i] = size * self.w[i]

    cdef int exchange(self, Checkpoint kept) except -1:
        self.block.typical = kept.real(self.block.typical)
        kept.doubles(self.location, 2 * self.d)
        kept.doubles(self.root, self.d * self.d)
        return self.kernel.exchange(kept)
