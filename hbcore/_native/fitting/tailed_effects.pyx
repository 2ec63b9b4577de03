"""Heavy-tailed effects or structured errors in a likelihood with normal ones, by expectation propagation (Minka, 2001).

A level's effects are Lambda v, and v is a normal mixture of unit scale. In the inner likelihood v has a normal site
instead: a mean, and one precision. Leaving the site out gives the level's cavity, and the cavity times the mixture is
its tilted distribution. The sites move until each level has its tilted mean and variance. There the likelihood is
stationary in them, so its gradient is the inner one, but for the mixtures' own parameters: those have the tilted means
of their scores.

The same serves for other independent items: a pedigree's Mendelian sampling terms, and the innovations of errors.
"""

from libc.math cimport INFINITY, exp, fabs, isfinite, log, sqrt
from libc.string cimport memcpy, memset

from hbcore._native.base.arena cimport copy_of
from hbcore._native.base.simd cimport axpy, dot
from hbcore._native.families.mixture cimport LAPLACE, STUDENT_T, Mixture
from hbcore._native.families.tilted cimport Item, Natural, natural_of, tilt
from hbcore._native.fitting.cone cimport Cone, add_derivative
from hbcore._native.fitting.laplace cimport Laplace
from hbcore._native.fitting.mixed_objective cimport MixedObjective, Term
from hbcore._native.fitting.structured_reml cimport StructuredLikelihood
from hbcore._native.linalg cimport dense
from hbcore._native.terms.mendelian cimport Mendelian

import numpy as np

cdef enum:
    MOST_SWEEPS = 100

cdef double AT_REST = 1e-9  # root mean square change of the levels' moments, in their sds
cdef double ROUNDING = 1e-5  # such a change that rounding may keep from shrinking
cdef double NEAR = 3e-4  # below which slow progress is that of a level between two modes, which damping would not help
cdef double LEAST_PRECISION = 0.05  # of E(1 / w). An outlier asks for less than zero, which the equations cannot take.
cdef double LEAST_SHARE = 0.4  # of E(1 / w), for errors
cdef double LEAST_VARIANCE = 1e-12  # of an error, which has none without random terms
cdef double SPACING = 1e-5  # of differences of a mixture's natural parameters


cdef Natural natural_at(Mixture mixture, const double* x) noexcept nogil:
    """The coordinates are log(df - 1); or log(shape), skew and lam."""
    cdef double[3] unused
    cdef Py_ssize_t a
    for a in range(mixture.n_parameters):
        mixture.values[a] = x[a] if a else exp(x[0]) + (mixture.kind == STUDENT_T)
    mixture.locate(unused)
    return natural_of(mixture)


cdef double matching_precision(const Item* item, const double* scores, const double* v, Py_ssize_t k) noexcept nogil:
    """That of the site which removes the same share of the cavity's variance, summed over its axes, as the mixture."""
    if k == 1:
        return item.curvature / item.rest
    cdef double wanted = -item.rest, precision = item.curvature, removed, kept
    cdef Py_ssize_t a, _round
    for a in range(k):
        wanted += v[a] * scores[a] * scores[a]
    if wanted <= 0 or wanted > k - 1e-6:  # so near k, the data say too little to survive rounding
        return 0 if wanted <= 0 else precision
    for _round in range(30):
        removed = kept = 0
        for a in range(k):
            removed, kept = removed + precision * v[a] / (1 + precision * v[a]), kept + 1 / (1 + precision * v[a])
        precision *= wanted * kept / ((k - wanted) * removed)
    return min(precision, 10 * item.curvature)


cdef class TailedEffects(MixedObjective):
    """A point is that of `inner` with the mixtures' coordinates, within `limits`, inserted at `first`.

    `tails` are `hbcore.mixed.priors.tails.Tail`s. `inner` must own its Gram and their factors' precisions, and be a
    `TailedRecords` if the errors have one. The two share their equations.
    """

    def __init__(self, MixedObjective inner not None, blocks, tails, Py_ssize_t first, limits):
        cdef Py_ssize_t n = inner.cone.size, size = inner.gram.size, widest = 0, i, f, m, k
        cdef Mixture mixture
        cdef Tail* tail
        MixedObjective.__init__(self, inner.equations, blocks)
        self.inner, self.first, self.n_tails, self.means = inner, first, len(tails), self.arena.doubles(size)
        self.terms, self.blocks, self.traces = inner.terms, inner.blocks, inner.traces
        self.whole, self.flat = inner.whole, inner.flat
        self.with_fixed = isinstance(inner, StructuredLikelihood) and (<StructuredLikelihood>inner).restricted
        self.fixed_root, self.equations.reduced.cancelled = inner.fixed_root, &inner.cancelled
        self.tails = <Tail*>self.arena.zeros(self.n_tails * sizeof(Tail))
        if self.equations.is_probed:
            self.on_pattern = self.arena.doubles(self.gram.n_values)
        for i, own in enumerate(tails):
            tail, mixture, pedigree, m, k = self.tails + i, own.mixture(1), own.mendelian, own.n, own.dimension
            self.arena.held += [mixture, pedigree]
            f = own.group.index if own.group else -1
            tail.mixture, tail.factor, tail.n, tail.k = <void*>mixture, f, m, k
            tail.first, tail.n_coordinates = first + self.n_own, mixture.n_parameters
            tail.targets, tail.weights = self.arena.doubles(m), self.arena.doubles(m)
            tail.mean_targets, tail.by_covariance = self.arena.doubles(m * k), self.arena.doubles(k * k)
            self.n_own, widest = self.n_own + mixture.n_parameters, max(widest, k)
            if f >= 0 and pedigree is None:
                if not isinstance(self.gram.relations[f], np.ndarray):
                    raise ValueError("a factor with heavy tails needs a diagonal precision")
                tail.precisions, tail.means = self.gram.precisions[f].values, self.means + self.gram.first[f]
                tail.deviations, tail.blocks = inner.v + self.gram.first[f], self.blocks[f]
                continue
            tail.deviations, tail.blocks = self.arena.doubles(m * k), self.arena.doubles(m * k * k)
            self.has_rough_curvature = True
            if f < 0:
                self.records = <TailedRecords?>inner
                tail.precisions, tail.means = self.records.precisions, self.records.means
                self.on_pattern = self.records.changed.values
            elif self.equations.is_probed:
                raise ValueError("fit() of heavy-tailed effects on a pedigree needs solver='direct'; or use sample()")
            else:
                tail.pedigree = <void*><Mendelian?>pedigree
                tail.precisions, tail.means = self.arena.doubles(m), self.arena.doubles(m * k)
        self.cone = Cone(inner.dimensions()[0], n - inner.cone.n_packed + self.n_own)
        self.cone.bound(np.insert(np.full(n, -np.inf), first, limits[0]),
                        np.insert(np.full(n, np.inf), first, limits[1]))
        self.inner_point, self.inner_gradient = self.arena.doubles(n), self.arena.doubles(n)
        self.inner_curvature, self.small = self.arena.doubles(n * n), self.arena.doubles(4 * widest * (widest + 1))
        self.pair, self.restriction_gradient = self.arena.doubles(2 * self.cone.size), self.arena.doubles(n)
        inner.prior_mean = inner.arena.doubles(size)
        self.forget_sites()

    def take_restriction(self):
        """That of an inner GLMM, if it has one. It is then added once, and not in each sweep."""
        if isinstance(self.inner, Laplace) and (<Laplace>self.inner).restriction is not None:
            self.restriction, (<Laplace>self.inner).restriction = (<Laplace>self.inner).restriction, None

    cdef double profile_at(self, const double* point) noexcept nogil:
        cdef double value = MixedObjective.profile_at(self, point)
        if self.restriction is not None and isfinite(value):
            self.restriction.exact = self.exact
            value += self.restriction.value_at(self.inner_point)
        return value

    cdef void restrict_gradient(self, double* gradient) noexcept nogil:
        cdef Py_ssize_t i
        if self.restriction is not None:
            self.restriction.differentiate(self.restriction_gradient, NULL)
            for i in range(self.inner.cone.size):
                gradient[self.place_of(i)] += self.restriction_gradient[i]

    def cancel(self):
        self.cancelled = self.inner.cancelled = True

    def log_fixed_information(self):
        return self.inner.log_fixed_information()

    def weights(self, Py_ssize_t place):
        """Each item's E(1 / w) at the latest point; for the Laplace distribution, 1 / E(w)."""
        if not 0 <= place < self.n_tails:
            raise IndexError(f"there is no tail {place}")
        return copy_of(self.tails[place].weights, self.tails[place].n)

    cdef void forget_sites(self) noexcept nogil:
        cdef Py_ssize_t i, level
        for i in range(self.n_tails):
            memset(self.tails[i].means, 0, self.tails[i].n * self.tails[i].k * sizeof(double))
            self.tails[i].share = 1
            for level in range(self.tails[i].n):
                self.tails[i].precisions[level] = 1
        if self.records is not None:
            self.records.forget_sites()

    cdef void set_natural(self, Tail* tail, const double* point) noexcept nogil:
        cdef double[3] x
        cdef Natural above, below
        cdef Py_ssize_t a
        memcpy(x, point + tail.first, tail.n_coordinates * sizeof(double))
        for a in range(tail.n_coordinates):
            x[a] += SPACING
            above = natural_at(<Mixture>tail.mixture, x)
            x[a] -= 2 * SPACING
            below = natural_at(<Mixture>tail.mixture, x)
            x[a] = point[tail.first + a]
            tail.changes[a] = Natural(above.lam - below.lam, above.chi - below.chi, above.psi - below.psi,
                                      above.skew - below.skew, above.log_constant - below.log_constant, 0, 0)
        tail.gig = natural_at(<Mixture>tail.mixture, x)

    cdef double inner_value(self, bint exact) noexcept nogil:
        """At the present sites. The inner effects are about the sites' means, and ours include them."""
        cdef Py_ssize_t i, f, k, e, a
        cdef double* effects = self.inner.u
        cdef double mean, value
        self.inner.exact = exact
        self.inner.set_roots(self.inner_point)
        for i in range(self.n_tails):
            f, k = self.tails[i].factor, self.tails[i].k
            if f < 0:
                continue
            if self.tails[i].pedigree:
                memcpy(self.means + self.gram.first[f], self.tails[i].means, self.tails[i].n * k * sizeof(double))
                (<Mendelian>self.tails[i].pedigree).solve(self.means + self.gram.first[f], k)
                (<Mendelian>self.tails[i].pedigree).weigh(self.tails[i].precisions, self.gram.precisions[f].values)
            for e in range(self.gram.first[f], self.gram.first[f + 1]):
                a = (e - self.gram.first[f]) % k
                mean = dot(self.equations.roots[f] + a * k, self.means + e - a, k)
                effects[e] += self.inner.prior_mean[e] - mean  # where a search for the mode starts
                self.inner.prior_mean[e] = mean
        value = self.inner.value_at(self.inner_point)
        for e in range(self.gram.size):
            self.u[e], self.v[e] = self.inner.u[e] + self.inner.prior_mean[e], self.inner.v[e] + self.means[e]
        return value

    cdef void observe_terms(self, Tail* tail) noexcept nogil:
        """A pedigree's, while the reduced matrix holds its inverse."""
        cdef const int* columns = self.equations.layout.column_of_equation + self.gram.first[tail.factor]
        cdef const Py_ssize_t* start = (<Mendelian>tail.pedigree).start
        cdef const int* animals = (<Mendelian>tail.pedigree).columns
        cdef const double* values = (<Mendelian>tail.pedigree).values
        cdef const double* inverse = self.equations.reduced.values
        cdef Py_ssize_t k = tail.k, i, left, right, a, place
        (<Mendelian>tail.pedigree).multiply(self.inner.v + self.gram.first[tail.factor], k, tail.deviations)
        memset(tail.blocks, 0, tail.n * k * k * sizeof(double))
        for i in range(tail.n):
            for left in range(start[i], start[i + 1]):
                for right in range(start[i], start[i + 1]):
                    for a in range(k * k):
                        place = self.equations.layout.pattern.locate(columns[animals[left] * k + a // k],
                                                                     columns[animals[right] * k + a % k])
                        tail.blocks[i * k * k + a] += values[left] * values[right] * inverse[place]

    cdef void observe(self) noexcept nogil:
        """Find the items' posterior moments, which uses up the factor."""
        cdef Py_ssize_t n_pedigrees = 0, i
        for i in range(self.n_tails):
            if self.tails[i].pedigree:
                if not n_pedigrees:
                    self.equations.reduced.invert(self.with_fixed)
                    if self.equations.constrained is not None:
                        self.equations.constrained.project_inverse()
                self.observe_terms(self.tails + i)
                n_pedigrees += 1
        if n_pedigrees == self.n_tails:
            return
        if n_pedigrees:
            self.inner_value(False)
        if self.records is not None:  # the flat factors have no part in the inverse
            memset(self.on_pattern, 0, self.gram.n_values * sizeof(double))
        self.equations.invert(self.with_fixed, self.blocks, self.traces, self.on_pattern)
        if self.records is not None:
            self.records.observe(self.tails.deviations, self.tails.blocks)

    cdef double tilt_items(self, Tail* tail, double* squared_change) noexcept nogil:
        """Find the sites' targets and the scores. Returns what the mixture adds to the inner log-likelihood.

        An outlying error would get a faint site with a far mean, which misleads the rows near it. So all get one
        share of their weights, which keeps the total information. Their blocks become their slopes.
        """
        cdef Py_ssize_t k = tail.k, count = 1 + tail.n_coordinates, i, e, a, b
        cdef bint of_errors = tail.factor < 0
        cdef double* sizes = self.small
        cdef double* r = sizes + k
        cdef double* v = r + k
        cdef double* scores = v + k
        cdef double* axes = scores + k
        cdef double* slopes = axes + k * k
        cdef double* spare = slopes + k * k
        cdef double total = 0, wanted = 0, offered = 0, precision, target, left, deviation
        cdef double[N_SCORES] own
        cdef Natural gig = tail.gig
        cdef Item item
        memset(tail.by_covariance, 0, k * k * sizeof(double))
        memset(tail.scores, 0, sizeof(tail.scores))
        memset(tail.information, 0, sizeof(tail.information))
        for i in range(tail.n):
            e, precision = i * tail.k, tail.precisions[i]
            if of_errors:
                k, gig.chi = self.records.sizes[i], tail.gig.chi + self.records.blurs[i]
            memcpy(spare, tail.blocks + e * tail.k, k * k * sizeof(double))
            dense.eigen(spare, k, sizes, axes)
            for a in range(k):  # the cavity along each axis of the item's posterior
                left, deviation, r[a] = max(1 - precision * sizes[a], 1e-13), 0, 0
                for b in range(k):
                    deviation += axes[b * k + a] * tail.deviations[e + b]
                    r[a] += axes[b * k + a] * tail.means[e + b]
                r[a], v[a] = r[a] + deviation / left, max(sizes[a], LEAST_VARIANCE if of_errors else 1e-300) / left
                total += 0.5 * (log(v[a] * precision + 1) + (deviation / left) ** 2 / (v[a] + 1 / precision))
                spare[a] = deviation * precision  # the site's score
            tilt(&gig, r, v, k, &item, scores, slopes)
            total += item.log_mass - gig.log_constant
            tail.weights[i] = 1 / item.w if (<Mixture>tail.mixture).kind == LAPLACE else item.inverse
            target = matching_precision(&item, scores, v, k)
            if of_errors:
                left, deviation = 1 / (1 + precision * v[0]), max(target, min(tail.weights[i], 1e3))
                left /= max(1 + target * v[0], 1e-3)
                wanted, offered, target = wanted + left * target, offered + left * deviation, tail.share * deviation
            tail.targets[i] = target = max(target, LEAST_PRECISION * min(tail.weights[i], 1e3))
            for a in range(k):
                left = 1 / (1 + precision * v[a])
                squared_change[0] += ((scores[a] - spare[a]) ** 2 * (v[a] + 1 / precision)
                                      + ((target / precision - 1) * left) ** 2)
                r[a] -= (v[a] + 1 / target) * scores[a]
            for b in range(k):
                tail.mean_targets[e + b] = dot(axes + b * k, r, k)
            dense.multiply(axes, False, slopes, False, k, spare)
            dense.multiply(spare, False, axes, True, k, tail.blocks + e * tail.k if of_errors else slopes)
            axpy(1, slopes, tail.by_covariance, k * k)
            scores_of(tail, &item, own)
            axpy(1, own, tail.scores, count)
            for a in range(count):
                axpy(own[a], own, &tail.information[a * N_SCORES], count)
        if of_errors:
            target = max(wanted / offered, LEAST_SHARE)
            squared_change[0], tail.share = squared_change[0] + tail.n * (target - tail.share) ** 2, target
        return total

    cdef void move_sites(self, Tail* tail, double share) noexcept nogil:
        """In their natural parameters."""
        cdef Py_ssize_t i, e
        cdef double old, new
        for i in range(tail.n):
            old, new = (1 - share) * tail.precisions[i], share * tail.targets[i]
            tail.precisions[i] = old + new
            for e in range(i * tail.k, (i + 1) * tail.k):
                tail.means[e] = (old * tail.means[e] + new * tail.mean_targets[e]) / (old + new)

    cdef double value_at(self, const double* point) noexcept nogil:
        cdef Py_ssize_t n = self.inner.cone.size, n_items = 0, i, sweep
        cdef bint is_near
        cdef double value, added, distance, previous = INFINITY, share = 1
        self.n_evaluations += 1
        memcpy(self.inner_point, point, self.first * sizeof(double))
        memcpy(self.inner_point + self.first, point + self.first + self.n_own, (n - self.first) * sizeof(double))
        for i in range(self.n_tails):
            self.set_natural(self.tails + i, point)
            n_items += self.tails[i].n
        for sweep in range(MOST_SWEEPS):
            if not isfinite(self.inner_value(False)) or self.cancelled:
                break
            self.observe()
            added = distance = 0
            for i in range(self.n_tails):
                added += self.tilt_items(self.tails + i, &distance)
            distance = sqrt(distance / n_items)
            is_near = distance < NEAR and (sweep == MOST_SWEEPS - 1 or 0.9 * previous < distance < ROUNDING)
            if is_near or distance < max(AT_REST, 0.03 * sqrt(self.slack / n_items)):
                if self.records is not None:
                    self.records.learn(self.tails.blocks, self.tails.weights)
                value = self.inner_value(self.exact)  # the inverse took the factor's place
                self.noise = self.inner.noise + 0.01 + 1e-4 * n_items  # not every site can match its variance
                return value + added
            if not isfinite(distance):
                break
            share = max(0.7 * share, 0.2) if distance > (1 if distance < NEAR else 0.9) * previous else share
            for i in range(self.n_tails):
                self.move_sites(self.tails + i, share)
            previous = distance
        self.forget_sites()
        return -INFINITY

    cdef void differentiate(self, double* gradient, double* curvature) noexcept nogil:
        cdef Py_ssize_t n = self.inner.cone.size, size = self.cone.size, i, j
        self.inner.differentiate(self.inner_gradient, NULL if curvature == NULL else self.inner_curvature)
        if curvature != NULL:
            memset(curvature, 0, size * size * sizeof(double))
        for i in range(n):
            gradient[self.place_of(i)] = self.inner_gradient[i]
            if curvature != NULL:
                for j in range(n):
                    curvature[self.place_of(i) * size + self.place_of(j)] = self.inner_curvature[i * n + j]
        for i in range(self.n_tails):
            self.write_gradient(self.tails + i, gradient)
            if curvature != NULL:
                self.mend_curvature(self.tails + i, curvature)
        self.restrict_gradient(gradient)

    cdef Py_ssize_t place_of(self, Py_ssize_t inner_place) noexcept nogil:
        return inner_place + self.n_own * (inner_place >= self.first)

    cdef void write_gradient(self, const Tail* tail, double* gradient) noexcept nogil:
        cdef Py_ssize_t t, k, a
        cdef const Term* term
        memcpy(gradient + tail.first, &tail.scores[1], tail.n_coordinates * sizeof(double))
        for t in range(self.n_terms):
            term, k = self.terms + t, self.terms[t].k
            if term.factor != tail.factor:
                continue
            for a in range(k):
                memcpy(self.small + a * k, tail.by_covariance + (term.start + a) * term.stride + term.start,
                       k * sizeof(double))
            dense.multiply(term.inverse_root, False, self.small, False, k, self.small + k * k)
            dense.multiply(self.small + k * k, False, term.inverse_root, True, k, self.small)
            memset(gradient + term.first_parameter, 0, k * (k + 1) // 2 * sizeof(double))
            add_derivative(0.5, self.small, k, gradient + term.first_parameter)

    cdef void mend_curvature(self, const Tail* tail, double* curvature) noexcept nogil:
        """The scores' outer products give that of the log scale and the coordinates. The inner curvature is stretched
        to agree on the scale, and a coordinate is tied to all else only through its regression on the scale.
        """
        cdef Py_ssize_t size = self.cone.size, t, k, i, j, a, b
        cdef double* direction = self.pair  # of the log scale
        cdef double* image = self.pair + size
        cdef const double* root
        cdef double along = 0, ratio, information = tail.information[0] + 1e-300
        memset(direction, 0, size * sizeof(double))
        memset(image, 0, size * sizeof(double))
        for t in range(self.n_terms):
            if self.terms[t].factor == tail.factor:
                k, i = self.terms[t].stride, self.terms[t].first_parameter
                root = self.equations.roots[tail.factor] + self.terms[t].start * k
                for a in range(self.terms[t].k):
                    for b in range(a + 1):
                        direction[i], image[i] = 2 * dot(root + a * k, root + b * k, k), 1
                        i += 1
        if tail.factor < 0:
            for i in range(self.records.first_own, self.first - self.records.residuals.serial):
                direction[i], image[i] = 2 * self.inner_point[i] + 1e-100, 1
        for i in range(size):
            along += direction[i] * dot(curvature + i * size, direction, size)
        ratio = sqrt(min(max(information / along, 1e-3), 10))
        for i in range(size):
            for j in range(size):
                curvature[i * size + j] *= (ratio if image[i] else 1) * (ratio if image[j] else 1)
        along *= ratio * ratio
        for i in range(size):
            image[i] = dot(curvature + i * size, direction, size)
        for a in range(tail.n_coordinates):
            j, ratio = tail.first + a, tail.information[a + 1] / information
            for i in range(size):
                curvature[i * size + j] = curvature[j * size + i] = ratio * image[i]
        for a in range(tail.n_coordinates):
            for b in range(tail.n_coordinates):
                ratio = tail.information[a + 1] * tail.information[b + 1] / (information * information)
                curvature[(tail.first + a) * size + tail.first + b] = (
                    tail.information[(a + 1) * N_SCORES + b + 1] + ratio * (along - information))
            curvature[(tail.first + a) * (size + 1)] += 0.5 * fabs(tail.scores[a + 1]) + 1e-9  # a step is at most 2


cdef void scores_of(const Tail* tail, const Item* item, double* scores) noexcept nogil:
    cdef const Natural* change
    cdef Py_ssize_t a
    scores[0] = item.by_scale
    for a in range(tail.n_coordinates):
        change = &tail.changes[a]
        scores[a + 1] = (change.lam * item.log_w - 0.5 * (change.chi * item.inverse + change.psi * item.w)
                         + change.skew * item.by_skew - change.log_constant) / (2 * SPACING)
