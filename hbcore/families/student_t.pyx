"""Student's t errors with the dispersion as their scale, for a model with a formula for that scale."""

from hbcore._native.families.density cimport Batch, Shapes, shapes_at
from hbcore._native.families.errors cimport standard_error
from hbcore._native.families.jets cimport Jet, add, exp, log1p, multiply, reciprocal, scale, shift, subtract
from hbcore._native.families.links cimport IDENTITY, Link, Linked
from hbcore._native.families.log_gamma cimport stirling_error

from scipy import special

from hbcore.families.errors import Errors
from hbcore.families.shapes import DF


cdef enum:
    LINKS = 1 << IDENTITY


cdef inline Jet inverse_df(Shapes shapes) noexcept nogil:
    return reciprocal(shift(1, exp(scale(-1, shapes.log[0]))))


cdef inline Jet log_density(double y, double trials, Linked mean, Linked dispersion, Shapes shapes) noexcept nogil:
    cdef Jet z = standard_error(y, trials, mean, dispersion)
    cdef Jet power = scale(-0.5, shift(2, exp(scale(-1, shapes.log[0]))))  # -(df + 1) / 2
    return multiply(power, log1p(multiply(inverse_df(shapes), multiply(z, z))))


cdef inline Jet log_normaliser(double y, Linked dispersion, Shapes shapes) noexcept nogil:
    return scale(-1, dispersion.log)


cdef void add_whole_normaliser(Batch* batch) noexcept nogil:
    """The ratio of gamma functions, by Stirling's formula, is the same for every row."""
    cdef Jet r = inverse_df(shapes_at(batch.log_shapes, batch.shapes_by_s)), twice = scale(2, r)
    cdef Jet ratio = subtract(stirling_error(multiply(twice, reciprocal(shift(1, r)))), stirling_error(twice))
    cdef Py_ssize_t i
    ratio = add(ratio, shift(-0.5, multiply(log1p(r), reciprocal(twice))))
    add_normaliser(batch)
    for i in range(batch.n):
        batch.result.value[i] += ratio.value
        batch.result.s[i] += ratio.s


class Distribution(Errors):
    shapes = (DF,)

    def standard_sf(self, z, shapes):
        return special.stdtr(shapes[0], -z)

    def standard_draw(self, size, shapes, generator):
        return generator.standard_t(shapes[0], size)


include "loops.pxi"

DENSITIES = density.densities_by_link(density.Loops(run, write_density, add_whole_normaliser, NULL), has_link,
                                      Distribution)
