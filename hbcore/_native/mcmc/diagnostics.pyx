"""Rank-normalised split R-hat and effective sample sizes (Vehtari, Gelman, Simpson, Carpenter and Bürkner, 2021).

One sort per quantity gives its ranks, its folded ranks and its tail quantiles.
"""

from libc.math cimport INFINITY, NAN, fabs, fmax, isfinite, isnan, log10, sqrt
from libc.string cimport memset

from hbcore._native.base.simd cimport cloned_void

import numpy as np

cdef enum:
    DIGIT_BITS = 11
    DIGITS = 2048

cdef Py_ssize_t DIRECT_LAGS = 128  # about what one FFT of all lags costs


cdef inline double total(const double* x, Py_ssize_t n) noexcept nogil:
    cdef double[8] sums = [0, 0, 0, 0, 0, 0, 0, 0]
    cdef Py_ssize_t i, lane
    for i in range(n >> 3):
        for lane in range(8):
            sums[lane] += x[8 * i + lane]
    for i in range(n & ~7, n):
        sums[0] += x[i]
    return sums[0] + sums[1] + sums[2] + sums[3] + sums[4] + sums[5] + sums[6] + sums[7]


cdef cloned_void add_products(const double* x, Py_ssize_t n, Py_ssize_t lag, double* out) noexcept nogil:
    # Sixteen partial sums hide the latency of the additions; simd.dot has four, to suit short vectors.
    cdef double[16] sums = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]
    cdef const double* later = x + lag
    cdef Py_ssize_t i, lane, count = n - lag
    for i in range(count >> 4):
        for lane in range(16):
            sums[lane] += x[16 * i + lane] * later[16 * i + lane]
    for i in range(count & ~15, count):
        sums[0] += x[i] * later[i]
    out[0] += total(sums, 16)


cdef inline double sum_of_squares(const double* x, Py_ssize_t n) noexcept nogil:
    cdef double squares = 0
    add_products(x, n, 0, &squares)
    return squares


cdef cloned_void make_keys(const double* x, Py_ssize_t n, double centre, double scale, int* keys) noexcept nogil:
    """Integers of two digits that never fall as x rises, and that spread its bulk evenly. NaN is last."""
    cdef Py_ssize_t i
    cdef double z, tail
    for i in range(n):
        z = (x[i] - centre) * scale
        tail = 0.5 / (1 + fabs(z))
        tail = tail if z < 0 else 1 - tail
        keys[i] = <int>(tail * (DIGITS * DIGITS - 2) if tail == tail else DIGITS * DIGITS - 1)


cdef bint sort_by_keys(const double* x, Py_ssize_t n, const int* keys, Py_ssize_t* halfway,
                       Py_ssize_t* order) noexcept nogil:
    """A radix sort, and then insertion among equal keys. False if that is slow."""
    cdef Py_ssize_t[DIGITS + 1] low, high
    cdef Py_ssize_t i, j, place, moves = 0
    memset(low, 0, sizeof(low))
    memset(high, 0, sizeof(high))
    for i in range(n):
        low[(keys[i] & (DIGITS - 1)) + 1] += 1
        high[(keys[i] >> DIGIT_BITS) + 1] += 1
    for i in range(DIGITS):
        low[i + 1] += low[i]
        high[i + 1] += high[i]
    for i in range(n):
        j = keys[i] & (DIGITS - 1)
        halfway[low[j]] = i
        low[j] += 1
    for i in range(n):
        j = keys[halfway[i]] >> DIGIT_BITS
        order[high[j]] = halfway[i]
        high[j] += 1
    for i in range(1, n):
        j, place = i, order[i]
        while j and x[order[j - 1]] > x[place]:
            order[j], j = order[j - 1], j - 1
        order[j], moves = place, moves + i - j
        if moves > 8 * n:
            return False
    return True


def argsort_rows(const double[:, ::1] rows not None):
    """As `rows.argsort()`, but in linear time."""
    cdef Py_ssize_t n = rows.shape[1], row
    cdef double scale
    result = np.empty((rows.shape[0], n), np.intp)
    cdef Py_ssize_t[:, ::1] order = result
    cdef Py_ssize_t[::1] halfway = np.empty(n, np.intp)
    cdef int[::1] keys = np.empty(n, np.intc)
    cdef double[:, ::1] sample = np.sort(rows[:, ::n // 32 + 1])
    cdef Py_ssize_t m = sample.shape[1]
    with nogil:
        for row in range(rows.shape[0] if n else 0):
            scale = 1 / (sample[row, 3 * m // 4] - sample[row, m // 4])
            make_keys(&rows[row, 0], n, sample[row, m // 2] if isfinite(sample[row, m // 2]) else 0,
                      scale if 0 < scale < INFINITY else 1, &keys[0])
            if not sort_by_keys(&rows[row, 0], n, &keys[0], &halfway[0], &order[row, 0]):
                with gil:
                    result[row] = np.argsort(rows[row])
    return result


cdef class Diagnoser:
    """Working space for quantities that each have `n_halves` half-chains of `length` draws, then `n_spare` more.

    The spare draws are the middles of odd chains. `scores[i]` is the normal score of the rank 1 + i / 2.
    """

    cdef Py_ssize_t n_halves, length, n_split, n_all
    cdef const double[::1] scores
    cdef double[::1] series, half_means, ascending, distances, spectral
    cdef Py_ssize_t[::1] places, folded_places
    cdef double within, pooled  # W and var+ of `series`
    cdef bint has_spectral

    def __init__(self, Py_ssize_t n_halves, Py_ssize_t length, Py_ssize_t n_spare, const double[::1] scores not None):
        if min(n_halves, length) < 2 or n_halves % 2 or n_spare < 0 or len(scores) != 2 * n_halves * length - 1:
            raise ValueError("the diagnostics need two half-chains of two draws, and a score for each half rank")
        self.n_halves, self.length, self.scores = n_halves, length, scores
        self.n_split = n_halves * length
        self.n_all = self.n_split + n_spare
        self.series, self.ascending, self.distances = np.empty((3, self.n_all))
        self.places, self.folded_places = np.empty((2, self.n_split), np.intp)
        self.half_means = np.empty(n_halves)

    def __call__(self, const double[:, ::1] draws not None, const Py_ssize_t[:, ::1] order not None):
        """For each row and its argsort: the standard error of the mean, bulk ESS, tail ESS and R-hat."""
        if draws.shape[1] != self.n_all or order.shape[1] != self.n_all or order.shape[0] != draws.shape[0]:
            raise ValueError("draws and order do not have the stated shape")
        result = np.full((draws.shape[0], 4), np.nan)
        cdef double[:, ::1] out = result
        cdef Py_ssize_t row
        with nogil:
            for row in range(draws.shape[0]):
                self.diagnose(&draws[row, 0], &order[row, 0], &out[row, 0])
        return result

    def ess_far(self, const double[:, ::1] draws not None, double distance, double rare):
        """For each row, the ESS of lying so many sds from the mean. NaN if at most the share `rare` of draws do."""
        if draws.shape[1] != self.n_all:
            raise ValueError("draws do not have the stated shape")
        result = np.full(draws.shape[0], np.nan)
        cdef double[::1] out = result
        cdef double* series = &self.series[0]
        cdef double mean, limit
        cdef Py_ssize_t n = self.n_all, row, i
        with nogil:
            for row in range(draws.shape[0]):
                mean = total(&draws[row, 0], n) / n
                for i in range(n):
                    series[i] = draws[row, i] - mean
                limit = distance * sqrt(sum_of_squares(series, n) / n)
                for i in range(n):
                    series[i] = 1.0 if fabs(series[i]) > limit else 0.0
                if total(series, n) > rare * n:
                    self.centre()
                    out[row] = self.ess()
        return result

    cdef int diagnose(self, const double* x, const Py_ssize_t* order, double* out) except -1 nogil:
        cdef Py_ssize_t i, kept = 0, last = self.n_all - 1
        cdef double* ascending = &self.ascending[0]
        cdef Py_ssize_t* places = &self.places[0]
        if isnan(x[order[last]]):  # NaN sorts last
            return 0
        for i in range(self.n_all):
            if order[i] < self.n_split:
                places[kept], ascending[kept] = order[i], x[order[i]]
                kept += 1
        cdef double median = 0.5 * ascending[kept // 2 - 1] + 0.5 * ascending[kept // 2]

        out[0] = self.error_of_mean(x, median, x[order[last]] - x[order[0]])
        # No draw lies between an interpolated quantile and the order statistic below it.
        out[2] = min(self.ess_below(x, x[order[last // 20]]), self.ess_below(x, x[order[19 * last // 20]]))
        self.load_scores(ascending, places)
        out[1], out[3] = self.ess(), self.r_hat()
        if isfinite(median):
            self.fold(median)
            self.load_scores(&self.distances[0], &self.folded_places[0])
            out[3] = fmax(out[3], self.r_hat())
        return 0

    cdef double error_of_mean(self, const double* x, double median, double span) except? -1 nogil:
        cdef double* series = &self.series[0]
        cdef Py_ssize_t i, n = self.n_all
        if span == 0 or not isfinite(span):
            return 0 if span == 0 else NAN
        for i in range(n):
            series[i] = (x[i] - median) / span  # so that squares neither overflow nor cancel
        cdef double summed = total(series, n)
        cdef double variance = (sum_of_squares(series, n) - summed * summed / n) / (n - 1)
        self.centre()
        return span * sqrt(variance / self.ess())

    cdef double ess_below(self, const double* x, double threshold) except? -1 nogil:
        cdef double* series = &self.series[0]
        cdef Py_ssize_t i
        for i in range(self.n_split):
            series[i] = 1.0 if x[i] <= threshold else 0.0
        self.centre()
        return self.ess()

    cdef void fold(self, double median) noexcept nogil:
        """Sort the distances from the median by merging the two ends of the sorted draws, largest first."""
        cdef const double* ascending = &self.ascending[0]
        cdef Py_ssize_t n = self.n_split, i, taken, low = 0, high = n - 1, below = n // 2 - 1, above = n // 2
        cdef bint from_low
        for i in range(n // 2):  # and from the middle outwards, so that two chains of comparisons overlap
            from_low = median - ascending[low] > ascending[high] - median
            taken = high + from_low * (low - high)  # without a branch, which would be mispredicted
            self.distances[n - 1 - i] = fabs(ascending[taken] - median)
            self.folded_places[n - 1 - i] = self.places[taken]
            low += from_low
            high -= 1 - from_low
            from_low = median - ascending[below] <= ascending[above] - median
            taken = above + from_low * (below - above)
            self.distances[i], self.folded_places[i] = fabs(ascending[taken] - median), self.places[taken]
            below -= from_low
            above += 1 - from_low

    cdef void load_scores(self, const double* ascending, const Py_ssize_t* places) noexcept nogil:
        """Set `series` to the normal scores of the ranks, ties sharing their mean rank."""
        cdef double* series = &self.series[0]
        cdef Py_ssize_t i, first = 0, last, n = self.n_split
        while first < n:
            last = first
            while last + 1 < n and ascending[last + 1] == ascending[first]:
                last += 1
            for i in range(first, last + 1):
                series[places[i]] = self.scores[first + last]
            first = last + 1
        self.centre()

    cdef void centre(self) noexcept nogil:
        """Take each half-chain's mean out of `series`, and find the variances within and over the half-chains."""
        cdef Py_ssize_t half, i, m = self.n_halves, n = self.length
        cdef double* x
        cdef double mean, between = 0
        for half in range(m):
            x = &self.series[half * n]
            self.half_means[half] = mean = total(x, n) / n
            for i in range(n):
                x[i] -= mean
        mean = total(&self.half_means[0], m) / m
        for half in range(m):
            between += (self.half_means[half] - mean) * (self.half_means[half] - mean) / (m - 1)
        self.within = sum_of_squares(&self.series[0], self.n_split) / (m * (n - 1))
        self.pooled = self.within * (n - 1) / n + between
        self.has_spectral = False

    cdef double r_hat(self) noexcept nogil:
        return sqrt(self.pooled / self.within)

    cdef double autocorrelation(self, Py_ssize_t lag) except? -2 nogil:
        cdef double products = 0
        cdef Py_ssize_t half
        if lag < DIRECT_LAGS:
            for half in range(self.n_halves):
                add_products(&self.series[half * self.length], self.length, lag, &products)
        else:
            if not self.has_spectral:
                with gil:
                    self.spectral = products_at_all_lags(self.series[:self.n_split], self.n_halves)
                self.has_spectral = True
            products = self.spectral[lag]
        return 1 - (self.within - products / self.n_split) / self.pooled

    cdef double ess(self) except? -1 nogil:
        """Geyer's initial monotone sequence, with Stan's last even term and its cap for antithetic chains."""
        if self.pooled == 0:
            return self.n_split
        cdef Py_ssize_t lag = 2
        cdef double even = 1, pair = 1 + self.autocorrelation(1), bound = INFINITY, time = -1
        while lag < self.length - 2 and pair > 0:
            bound = min(bound, pair)
            time += 2 * bound
            even = self.autocorrelation(lag)
            pair = even + self.autocorrelation(lag + 1)
            lag += 2
        if even > 0 or pair >= 0:
            time += even
        return self.n_split / max(time, 1 / log10(self.n_split))


cdef object products_at_all_lags(series, Py_ssize_t n_halves):
    from scipy import fft

    halves = np.reshape(series, (n_halves, -1))
    padded = fft.next_fast_len(2 * halves.shape[1], real=True)
    spectra = fft.rfft(halves, padded)
    return fft.irfft((spectra * spectra.conj()).real.sum(axis=0), padded)
