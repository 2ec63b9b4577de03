# Slice sampling along a line, by shrinking a window that is placed at random (Neal, 2003). The caller evaluates:
#
#     window = open_slice(rng, f(0), width)
#     while next_step(&window, rng):
#         if f(window.step) > window.level:
#             ...  # move by window.step, and stop
#
# The width must not depend on where along the line the chain is. If the attempts run out, the chain stays.

from hbcore._native.base.rng cimport Rng, exponential, uniform

cdef enum:
    SLICE_ATTEMPTS = 60


cdef struct Slice:
    double level      # the log-density that a step must exceed
    double low, high  # the window, relative to the present point
    double step       # the latest proposal
    int attempts      # that are left


cdef inline Slice open_slice(Rng* rng, double log_density, double width) noexcept nogil:
    cdef double level = log_density - exponential(rng), low = -width * uniform(rng)
    return Slice(level, low, low + width, 0, SLICE_ATTEMPTS)


cdef inline bint next_step(Slice* window, Rng* rng) noexcept nogil:
    """Shrink the window to the step that was rejected, if any, and propose another. False when out of attempts."""
    if window.step < 0:
        window.low = window.step
    elif window.step > 0:
        window.high = window.step
    window.step = window.low + (window.high - window.low) * uniform(rng)
    window.attempts -= 1
    return window.attempts >= 0
