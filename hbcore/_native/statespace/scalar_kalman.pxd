# The filter and smoother for one state and one observation, in registers. A diffuse state has infinite variance.

from libc.math cimport INFINITY, fabs, isnan, log

from hbcore._native.statespace.kalman cimport Kalman, Series, Tally, count_variance, log_likelihood


cdef inline Py_ssize_t regular_steps(Kalman k, Series* series, Py_ssize_t t, Tally* tally, double* last_mean,
                                     double* last_cov) noexcept nogil:
    """Continue a constant model from step t for as long as the numbers stay moderate; return the step reached.

    The variance is h top / bottom, and both move linearly: no step waits for a division, or branches on a gap. An
    innovation's variance is h times the growth of `bottom`, so their product telescopes.
    """
    cdef double a = k.transition.values[0], z = k.observation.values[0], h = k.obs_cov.values[0]
    cdef double ratio = k.state_cov.values[0] / h, mean = last_mean[0], top = last_cov[0] / h, bottom = 1
    cdef double squares = 0, count = 0, seen, before, reciprocal, innovation
    cdef double[2] weights = [1, 0], values = [0, 0]
    cdef Py_ssize_t stop = min(k.n, t + 4096)
    cdef bint missing
    if not top + ratio + a * a + z * z < 1e40:
        return t
    while t < stop and top + bottom < 1e100:
        values[0], missing = series.y[t], isnan(series.y[t]) != 0
        seen, before = weights[missing], bottom
        top = (a * a) * top + ratio * bottom
        bottom += (seen * z * z) * top
        reciprocal = 1 / bottom
        innovation = values[missing] - (seen * z * a) * mean
        mean = a * mean + (z * top * reciprocal) * innovation
        squares += innovation * innovation * (before * reciprocal)
        count += seen
        if series.mean != NULL:
            series.mean[t], series.cov[t] = mean, h * (top * reciprocal)
        t += 1
    tally.total += squares / h + count * log(h) + log(bottom)
    tally.count += count
    last_mean[0], last_cov[0] = mean, h * (top / bottom)
    return t


cdef inline void scalar_forward(Kalman k, Series* series) noexcept nogil:
    cdef Py_ssize_t t = 0, move, reached
    cdef double mean = series.belief[0], cov = series.belief[1], flat = series.belief[2]
    cdef double a, z, h, y, innovation, variance, precision
    cdef bint regular = not (k.transition.stride or k.state_cov.stride or k.observation.stride or k.obs_cov.stride)
    cdef Tally tally = Tally(1, 0, 0)
    regular = regular and series.offsets == NULL and k.obs_cov.values[0] > 0
    series.impossible, series.cancellation, series.undetermined = -1, 0, False
    while t < k.n and not k.cancelled[0]:
        if regular and flat == 0 and t > 0:
            reached = regular_steps(k, series, t, &tally, &mean, &cov)
            if reached > t:
                t = reached
                continue
        y, move = series.y[t], t - 1 + k.resumed
        z, h = k.observation.values[t * k.observation.stride], k.obs_cov.values[t * k.obs_cov.stride]
        if move >= 0:
            a = k.transition.values[move * k.transition.stride]
            mean = a * mean + (series.offsets[move] if series.offsets != NULL else 0)
            cov, flat = (a * a) * cov + k.state_cov.values[move * k.state_cov.stride], a * flat
        innovation, variance = y - z * mean, (z * z) * cov + h
        if isnan(y):
            pass
        elif flat * z != 0:
            count_variance(&tally, (flat * z) * (flat * z))
            mean, cov, flat = y / z, h / (z * z), 0
        elif variance != 0:
            precision = 1 / variance
            count_variance(&tally, variance)
            tally.total += innovation * innovation * precision
            mean, cov = (h * precision) * mean + (cov * z * precision) * y, cov * (h * precision)
        elif series.impossible < 0 and fabs(innovation) > 1e-8 * fabs(y):
            series.impossible = t
        if series.mean != NULL:
            series.mean[t], series.cov[t] = mean, INFINITY if flat else cov
        t += 1
    series.belief[0], series.belief[1], series.belief[2] = mean, cov, flat
    series.loglik = log_likelihood(&tally) if series.impossible < 0 else -INFINITY


cdef inline void scalar_backward(Kalman k, Series* series) noexcept nogil:
    """The recursion of Rauch, Tung and Striebel (1965), in place."""
    cdef Py_ssize_t t
    cdef double mean = series.mean[k.n - 1], cov = series.cov[k.n - 1], a, q, filtered, predicted, share, gain
    for t in range(k.n - 2, -1, -1):
        if k.cancelled[0]:
            return
        a, q = k.transition.values[t * k.transition.stride], k.state_cov.values[t * k.state_cov.stride]
        filtered = series.cov[t]
        predicted = a * a * filtered + q
        if filtered == INFINITY and a != 0:
            gain, filtered = 1 / a, q / (a * a)
        elif predicted > 0:
            share = filtered / predicted
            gain, filtered = a * share, q * share
        else:
            gain = 0
        predicted = a * series.mean[t] + (series.offsets[t] if series.offsets != NULL else 0)
        mean, cov = series.mean[t] + gain * (mean - predicted), filtered + (gain * gain) * cov
        series.mean[t], series.cov[t] = mean, cov
    series.undetermined = not cov < INFINITY
