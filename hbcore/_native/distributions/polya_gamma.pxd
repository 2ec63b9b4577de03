from hbcore._native.base.rng cimport Rng
from hbcore._native.distributions.tails cimport Tails


# One exact draw, in a time that is bounded over all parameters. NaN unless 0 < shape <= 1e15 and |tilt| <= 1e15.
cdef double polya_gamma(Rng* rng, double shape, double tilt) noexcept nogil

cdef double polya_gamma_log_density(double shape, double tilt, double x) noexcept nogil
cdef double polya_gamma_mean(double shape, double tilt) noexcept nogil
cdef double polya_gamma_variance(double shape, double tilt) noexcept nogil
cdef Tails polya_gamma_tails(double shape, double tilt)
