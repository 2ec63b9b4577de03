"""An approximation to a smooth density in a few dimensions, from which transitions take their proposals.

It is a mixture with a component at each mode. A component is a multivariate t distribution in coordinates that
straighten any ridge between two variances, and then remove each coordinate's skew (see `warp.pxd`).
"""

from libc.math cimport INFINITY, copysign, exp, fabs, isfinite, log, log1p, sqrt
from libc.string cimport memcpy, memset

from hbcore._native.base.simd cimport dot
from hbcore._native.linalg cimport dense
from hbcore._native.linalg.cholesky cimport LogSum, add_log, sum_of
from hbcore._native.mcmc.target cimport CORRELATION, LOG_SD, LOG_SLOPE_SD, Role
from hbcore._native.mcmc.warp cimport KNOTS_A_SIDE, bend, next_probe, set_knot, straighten, unwarp, warp

cdef double LEAST_CURVATURE = 0.1
cdef double RIDGE_CORRELATION = -0.2  # between two log sds, below which a ridge is looked for
cdef double DEPARTURE = 8             # of a log sd from the first mode, in the search for others
cdef double VAGUE = 0.07              # the posterior sd of a log sd that has about 100 levels behind it
cdef double FUNNEL = 0.27             # and of one with about seven
cdef double NEGLIGIBLE = 1e-4         # a mode's mass, beside that of the heaviest


cdef inline bint is_log_sd(Role role) noexcept nogil:
    return role == LOG_SD or role == LOG_SLOPE_SD


cdef class Reference:
    def __init__(self, Py_ssize_t size):
        cdef Arena arena = Arena()
        cdef Component* component
        cdef Py_ssize_t c
        self.arena, self.size, self.n = arena, size, size
        self.df = 5
        self.places, self.x = arena.hold_ints(list(range(size)), size), arena.doubles(size)
        self.components = <Component*>arena.zeros((MOST_COMPONENTS + 1) * sizeof(Component))  # and a candidate
        for c in range(MOST_COMPONENTS + 1):
            component = self.components + c
            component.ridges = <Ridge*>arena.zeros(size * sizeof(Ridge))
            component.sides = <Side*>arena.zeros(2 * size * sizeof(Side))
            component.mode, component.centre = arena.doubles(size), arena.doubles(size)
            component.root, component.covariance = arena.doubles(size * size), arena.doubles(size * size)
            component.sums, component.products = arena.doubles(size), arena.doubles(size * size)
        self.whole, self.probe, self.bent = arena.doubles(size), arena.doubles(size), arena.doubles(size)
        self.warped, self.standard, self.spacing = arena.doubles(size), arena.doubles(size), arena.doubles(size)
        self.gradient, self.step = arena.doubles(size), arena.doubles(size)
        self.curvature, self.axes = arena.doubles(size * size), arena.doubles(size * size)
        self.densities = arena.doubles(MOST_COMPONENTS)

    cdef double evaluate(self, Target target, const double* point) noexcept nogil:
        cdef Py_ssize_t i
        if target.cancelled[0]:
            return -INFINITY
        if self.n < self.size:
            memcpy(self.whole, self.x, self.size * sizeof(double))
            for i in range(self.n):
                self.whole[self.places[i]] = point[i]
            point = self.whole
        self.n_evaluations += 1
        cdef double value = target.log_density(point)
        return value if isfinite(value) else -INFINITY

    cdef void get_point(self, double* point) noexcept nogil:
        cdef Py_ssize_t i
        for i in range(self.n):
            point[i] = self.x[self.places[i]]

    cdef void set_point(self, const double* point) noexcept nogil:
        cdef Py_ssize_t i
        for i in range(self.n):
            self.x[self.places[i]] = point[i]

    cdef double log_t(self, const double* z) noexcept nogil:
        return -0.5 * (self.df + self.n) * log(1 + dot(z, z, self.n) / self.df)

    cdef double place(self, const Component* component, const double* z, double* point) noexcept nogil:
        """Find the point that z stands for, and return the log of the component's weighted density there."""
        cdef Py_ssize_t n = self.n, i
        cdef LogSum slopes = LogSum(0, 1)
        cdef double slope, warped
        for i in range(n):
            warped = component.centre[i] + dot(component.root + i * n, z, i + 1)
            point[i] = component.mode[i] + unwarp(component.sides + 2 * i, warped, &slope)
            add_log(&slopes, slope)
        bend(component.ridges, component.n_ridges, point)
        return component.log_height + self.log_t(z) - sum_of(slopes)

    cdef double standardise(self, const Component* component, const double* point, double* z) noexcept nogil:
        """The inverse of `place`, with the same result. It also sets `warped`."""
        cdef Py_ssize_t n = self.n, i
        cdef LogSum slopes = LogSum(0, 1)
        cdef double slope
        memcpy(z, point, n * sizeof(double))
        straighten(component.ridges, component.n_ridges, z)
        for i in range(n):
            self.warped[i] = warp(component.sides + 2 * i, z[i] - component.mode[i], &slope)
            z[i] = self.warped[i] - component.centre[i]
            add_log(&slopes, slope)
        dense.solve_lower(component.root, n, z, 1)
        return component.log_height + self.log_t(z) + sum_of(slopes)

    cdef double log_mixture(self, const double* point, Py_ssize_t known, double log_known) noexcept nogil:
        """The log-density of the whole reference, given one component's part of it."""
        cdef Py_ssize_t c
        cdef double largest = -INFINITY, total = 0
        if self.n_components == 1:
            return log_known
        for c in range(self.n_components):
            self.densities[c] = log_known if c == known else self.standardise(self.components + c, point, self.standard)
            largest = max(largest, self.densities[c])
        for c in range(self.n_components):
            total += exp(self.densities[c] - largest)
        return largest + log(total)

    cdef void locate_mode(self, const Component* component, double* point) noexcept nogil:
        memcpy(point, component.mode, self.n * sizeof(double))
        bend(component.ridges, component.n_ridges, point)

    cdef double height(self, Target target, const Component* component, const double* straight) noexcept nogil:
        """The target's log-density at a point in the component's straightened coordinates."""
        memcpy(self.bent, straight, self.n * sizeof(double))
        bend(component.ridges, component.n_ridges, self.bent)
        return self.evaluate(target, self.bent)

    cdef void differentiate(self, Target target, const Component* component, bint jointly) noexcept nogil:
        """By central differences; the mixed derivatives only if `jointly`. What cannot be evaluated counts as zero."""
        cdef Py_ssize_t n = self.n, i, j
        cdef const double* at = component.mode
        cdef double* x = self.probe
        cdef double* h = self.spacing
        cdef double* curvature = self.curvature
        cdef double above, below, mixed
        memcpy(x, at, n * sizeof(double))
        memset(curvature, 0, n * n * sizeof(double))
        for i in range(n):
            for j in range(i, -1 if jointly else i - 1, -1):
                x[i], x[j] = at[i] + h[i], at[j] + h[j]
                above = self.height(target, component, x) - component.peak
                x[i], x[j] = at[i] - h[i], at[j] - h[j]
                below = self.height(target, component, x) - component.peak
                x[i], x[j] = at[i], at[j]
                if i == j:
                    self.gradient[i] = (above - below) / (2 * h[i]) if isfinite(above + below) else 0
                    mixed = -(above + below) / (h[i] * h[i])
                else:
                    mixed = -(above + below + curvature[i * n + i] * h[i] * h[i]
                              + curvature[j * n + j] * h[j] * h[j]) / (2 * h[i] * h[j])
                curvature[i * n + j] = curvature[j * n + i] = mixed if isfinite(mixed) else 0
        for i in range(n):
            h[i] = 0.1 / sqrt(fabs(curvature[i * n + i]) + 1)

    cdef bint is_covered(self, const Component* component) noexcept nogil:
        """Whether a candidate has come within the bulk of a component that is already there, and that fits there."""
        cdef const Component* known
        cdef Py_ssize_t c
        cdef double log_ratio
        for c in range(self.n_components):
            known = self.components + c
            self.locate_mode(component, self.bent)
            log_ratio = component.peak - self.standardise(known, self.bent, self.standard)
            if dot(self.standard, self.standard, self.n) < self.n + 3:
                self.locate_mode(known, self.bent)
                if log_ratio < known.peak - self.standardise(known, self.bent, self.standard) + 1.5:
                    return True
        return False

    cdef bint maximise(self, Target target, Component* component, bint jointly) noexcept nogil:
        """Take the component's mode uphill by Newton's method. False if that leads to a mode that is already known.

        Unless `jointly`, the steps ignore the mixed derivatives. They cost far less, and stop short of a valley.
        """
        cdef Py_ssize_t n = self.n, i, j, _step, _attempt
        cdef double* step = self.step
        cdef double length, value = -INFINITY
        for _step in range(50):
            self.differentiate(target, component, jointly)
            if target.cancelled[0]:
                break
            dense.eigen(self.curvature, n, step, self.axes)
            for i in range(n):
                for j in range(n):
                    self.axes[i * n + j] /= sqrt(max(fabs(step[j]), LEAST_CURVATURE if jointly else 0.001))
            length = 1
            for i in range(n):
                for j in range(n):
                    component.covariance[i * n + j] = dot(self.axes + i * n, self.axes + j * n, n)
                step[i] = dot(component.covariance + i * n, self.gradient, n)
                if jointly:
                    length = min(length, 2 / fabs(step[i]))
                elif fabs(step[i]) > 0.7:  # far out, this is the distance to a log sd's mode
                    step[i] = copysign(max(0.5 * log1p(2 * fabs(step[i])), 0.7), step[i])
            for _attempt in range(12):
                for i in range(n):
                    self.probe[i] = component.mode[i] + length * step[i]
                value = self.height(target, component, self.probe)
                if value > component.peak:
                    break
                length *= 0.4
            if not value > component.peak:
                break
            component.peak = value
            memcpy(component.mode, self.probe, n * sizeof(double))
            if self.is_covered(component):
                return False
            if dot(step, self.gradient, n) < 0.5:
                break
        return True

    cdef double along(self, Target target, const Component* component, const double* direction,
                      double length) noexcept nogil:
        """The sum of the log-densities at this multiple of the direction, on either side of the mode."""
        cdef Py_ssize_t i, side
        cdef double total = 0
        for side in range(2):
            for i in range(self.n):
                self.probe[i] = component.mode[i] + (2 * side - 1) * length * direction[i]
            total += self.height(target, component, self.probe)
        return total

    cdef bint add_ridge(self, Target target, Component* component) noexcept nogil:
        """Straighten the two log sds that are most opposed, if the density is higher along the L than its tangent."""
        cdef Py_ssize_t n = self.n, a = -1, b = -1, i, j
        cdef const double* covariance = component.covariance
        cdef double* direction = self.step
        cdef double least = RIDGE_CORRELATION, correlation
        for i in range(n):  # for now, `direction` marks the log sds, which a ridge's total is and its ratio is not
            direction[i] = is_log_sd(target.role_of(self.places[i]))
        for i in range(component.n_ridges):
            direction[component.ridges[i].ratio] = 0
        for i in range(n):
            for j in range(i):
                correlation = covariance[i * n + j] / sqrt(covariance[i * n + i] * covariance[j * n + j])
                if direction[i] and direction[j] and correlation < least:
                    least, a, b = correlation, i, j
        if a < 0:
            return False
        for i in range(n):  # each coordinate's covariance with the log ratio
            direction[i] = covariance[i * n + a] - covariance[i * n + b]
        # The total is to be uncorrelated with the ratio, which fixes the first variance's share of it at the mode.
        cdef double variance = direction[a] - direction[b], odds = -direction[b] / direction[a]
        cdef double length = min(2 / sqrt(variance), 2 / variance), tangent = self.along(target, component, direction,
                                                                                         length)
        cdef Ridge* ridge = component.ridges + component.n_ridges
        ridge[0] = Ridge(a, b, 0.5 * log(odds) - component.mode[a] + component.mode[b])
        straighten(ridge, 1, component.mode)
        component.n_ridges += 1
        direction[a], direction[b] = variance, 0
        if self.along(target, component, direction, length) > tangent + 0.5:
            return True
        component.n_ridges -= 1
        bend(ridge, 1, component.mode)
        return False

    cdef bint correct_ridge(self, Component* component) noexcept nogil:
        """Change the latest ridge's weights if its total is still correlated with its ratio. False if it is not."""
        cdef Ridge* ridge = component.ridges + component.n_ridges - 1
        cdef const double* of_ratio = component.covariance + ridge.ratio * self.n
        cdef double slope = of_ratio[ridge.total] / of_ratio[ridge.ratio], log_ratio = component.mode[ridge.ratio]
        cdef double share = 1 / (1 + exp(-2 * (log_ratio + ridge.shift))) - slope
        cdef double r_squared = slope * of_ratio[ridge.total] / component.covariance[ridge.total * (self.n + 1)]
        if r_squared < 0.002 or not 0 < share < 1:
            return False
        bend(ridge, 1, component.mode)
        ridge.shift = 0.5 * log(share / (1 - share)) - log_ratio
        straighten(ridge, 1, component.mode)
        return True

    cdef void fit_warp(self, Target target, Component* component) noexcept nogil:
        """Probe each coordinate's profile: the better of leaving the others at the mode and of letting them follow."""
        cdef Py_ssize_t n = self.n, i, j
        cdef int above, knot
        cdef double* x = self.probe
        cdef double* covariance
        cdef double distance, shift, value, tie
        for i in range(n):
            covariance, tie = component.covariance + i * n, -1
            for j in range(n):  # the sum of its squared correlations with the others
                tie += covariance[j] ** 2 / (covariance[i] * component.covariance[j * n + j])
            for above in range(2):
                for knot in range(1, KNOTS_A_SIDE + 1):
                    distance = next_probe(component.sides + 2 * i + above, knot, sqrt(covariance[i]))
                    shift = distance if above else -distance
                    memcpy(x, component.mode, n * sizeof(double))
                    x[i] += shift
                    value = self.height(target, component, x)
                    for j in range(n):
                        x[j] = component.mode[j] + shift * covariance[j] / covariance[i]
                    if tie > 0.02:
                        value = max(value, self.height(target, component, x))
                    set_knot(component.sides + 2 * i + above, knot, distance, component.peak - value)

    cdef void fit_scale(self, Component* component, double trust) noexcept nogil:
        """Blend the moments of the component's draws, which get the weight `trust`, with those at its mode."""
        cdef Py_ssize_t n = self.n, i, j
        cdef const double* at_mode = component.covariance
        cdef const double* sums = component.sums
        cdef double count = max(component.count, 1), drawn, implied
        for i in range(n):
            component.centre[i] = trust * sums[i] / count
            for j in range(i + 1):
                drawn = component.products[i * n + j] / count - trust * sums[i] * sums[j] / (count * count)
                implied = at_mode[i * n + j] / sqrt(at_mode[i * n + i] * at_mode[j * n + j])
                component.root[i * n + j] = trust * drawn + (1 - trust) * implied
        if not dense.cholesky(component.root, n):
            memset(component.root, 0, n * n * sizeof(double))
            for i in range(n):
                component.root[i * n + i] = 1

    cdef void set_weight(self, Component* component, double weight) noexcept nogil:
        cdef Py_ssize_t i
        component.weight, component.log_height = weight, log(weight)
        for i in range(self.n):
            component.log_height -= log(component.root[i * self.n + i])

    cdef bint add_mode(self, Target target, const double* start) noexcept nogil:
        """Add a component at the mode that `start` leads to, unless that is known already or the density is zero."""
        cdef Py_ssize_t n = self.n, i
        cdef Component* component = self.components + self.n_components
        memcpy(component.mode, start, n * sizeof(double))
        for i in range(n):
            self.spacing[i] = 0.02
        component.n_ridges, component.peak = 0, self.evaluate(target, start)
        if component.peak == -INFINITY or (self.n_components and not self.maximise(target, component, False)):
            return False
        if not self.maximise(target, component, True):
            return False
        while not target.cancelled[0] and self.add_ridge(target, component):
            for i in range(3):  # the curvature was misleading while the ridge was bent
                if not self.maximise(target, component, True):
                    return False
                if i == 2 or not self.correct_ridge(component):
                    break
        self.fit_warp(target, component)
        component.count = 0
        memset(component.sums, 0, n * sizeof(double))
        memset(component.products, 0, n * n * sizeof(double))
        self.fit_scale(component, 0)
        self.set_weight(component, 1)
        self.n_components += 1
        self.drop_light_modes()
        return True

    cdef void drop_light_modes(self) noexcept nogil:
        """Find each component's share of the mass, sort them by it, and keep those that matter."""
        cdef Component* components = self.components
        cdef Py_ssize_t c, d, i
        cdef double total = 0, heaviest
        for c in range(self.n_components):
            components[c].share = components[c].peak - components[c].log_height
            for i in range(2 * self.n):  # the warp's scale, out to about two standard deviations
                components[c].share += 0.5 * log(components[c].sides[i].x[2] / components[c].sides[i].z[2])
            for d in range(c, 0, -1):
                if components[d].share > components[d - 1].share:
                    components[d], components[d - 1] = components[d - 1], components[d]
        heaviest = components[0].share
        self.n_components = min(self.n_components, <Py_ssize_t>MOST_COMPONENTS)
        while components[self.n_components - 1].share < heaviest + log(NEGLIGIBLE):
            self.n_components -= 1
        for c in range(self.n_components):
            total += exp(components[c].share - heaviest)
        for c in range(self.n_components):
            components[c].share = exp(components[c].share - heaviest) / total

    cdef void search(self, Target target, double* start) noexcept nogil:
        """For further modes: from each doubtful sd far above and far below the first mode, and from all sds so.

        A large variance lets a term stand in for a fixed effect that the formula lacks, or absorb outlying levels.
        The first coordinate is mostly sigma, and stays where it is when all the others move.
        """
        cdef Py_ssize_t n = self.n, chosen, i, side, n_moved, n_doubtful
        cdef Role role
        cdef bint is_doubtful, is_repeat
        for chosen in range(n + 1):
            for side in range(2):
                self.locate_mode(self.components, start)
                n_moved = n_doubtful = 0
                for i in range(n):
                    role = target.role_of(self.places[i])
                    is_doubtful = role == LOG_SLOPE_SD or self.components.covariance[i * n + i] > VAGUE * VAGUE
                    if role == CORRELATION:
                        start[i] = 0
                    elif is_log_sd(role) and (i > 0 or n == 1 if chosen == n else i == chosen and is_doubtful):
                        start[i] += (2 * side - 1) * DEPARTURE
                        n_moved, n_doubtful = n_moved + 1, n_doubtful + is_doubtful
                is_repeat = chosen == n and n_moved == n_doubtful == 1
                if n_moved and not is_repeat and not target.cancelled[0]:
                    self.add_mode(target, start)

    cdef bint has_funnel(self, Target target) noexcept nogil:
        """Whether the sd of a correlated effect is so uncertain that the spread of its correlations depends on it."""
        cdef Py_ssize_t i
        cdef Role role
        cdef bint has_correlations = False, has_tail = False
        for i in range(self.n):
            role = target.role_of(self.places[i])
            has_correlations |= role == CORRELATION
            has_tail |= role == LOG_SLOPE_SD and self.components.covariance[i * self.n + i] > FUNNEL * FUNNEL
        return has_correlations and has_tail

    cdef int exchange(self, Checkpoint kept) except -1:
        cdef Py_ssize_t n, c, i
        cdef Component* component
        cdef Ridge* ridge
        kept.doubles(self.x, self.size)
        n = self.n = kept.count(self.n, self.size)
        self.df = kept.between(self.df, 1, INFINITY)
        for i in range(n):
            self.places[i] = kept.count(self.places[i], self.size - 1)
        self.n_components = kept.count(self.n_components, MOST_COMPONENTS)
        for c in range(self.n_components):
            component = self.components + c
            component.weight, component.log_height = kept.real(component.weight), kept.real(component.log_height)
            component.n_ridges = kept.count(component.n_ridges, n)
            for i in range(component.n_ridges):
                ridge = component.ridges + i
                ridge[0] = Ridge(kept.count(ridge.ratio, n - 1), kept.count(ridge.total, n - 1), kept.real(ridge.shift))
            kept.doubles(component.mode, n)
            kept.doubles(component.centre, n)
            kept.doubles(component.root, n * n)
            kept.doubles(<double*>component.sides, 2 * n * sizeof(Side) // sizeof(double))
        return 0
