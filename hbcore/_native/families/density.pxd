from hbcore._native.families.jets cimport Jet, variable
from hbcore._native.families.links cimport Link, Linked, logarithmic

cdef enum:
    BATCH = 128  # rows

cdef enum Predictor:
    MEAN
    DISPERSION
    ZERO_INFLATION
    MOST_PREDICTORS

cdef enum Order:
    VALUES
    SLOPES  # and the derivatives t and s
    WHOLE


cdef struct Pass:
    # Over all the rows, for one predictor a row. The outputs that are not wanted are NULL.
    Py_ssize_t n
    const double* y
    const double* trials
    const double* eta
    double log_dispersion
    double* value
    double* score
    double* weight


cdef struct Jets:
    double[BATCH] value, t, tt, s, st, stt


cdef struct Batch:
    # A few rows with all their predictors, and the directions in which those move.
    Py_ssize_t n
    Order order
    double[MOST_PREDICTORS] by_t, by_s
    double[BATCH] y, trials
    double[MOST_PREDICTORS][BATCH] eta
    Jets result, spare


cdef struct Loops:
    # What "loops.pxi" makes of a family's log-density.
    void (*run)(Link link, const Pass* rows) noexcept nogil
    void (*write_density)(Link link, Batch* batch) noexcept nogil
    void (*add_normaliser)(Batch* batch) noexcept nogil


cdef inline Jet load(const Jets* jets, Py_ssize_t i) noexcept nogil:
    return Jet(jets.value[i], jets.t[i], jets.tt[i], jets.s[i], jets.st[i], jets.stt[i])


cdef inline void store(Jet jet, Order order, Jets* jets, Py_ssize_t i) noexcept nogil:
    jets.value[i] = jet.value
    if order != VALUES:
        jets.t[i], jets.s[i] = jet.t, jet.s
    if order == WHOLE:
        jets.tt[i], jets.st[i], jets.stt[i] = jet.tt, jet.st, jet.stt


cdef inline Linked dispersion_at(double log_value, double by_t, double by_s) noexcept nogil:
    """It is kept from e^-69 to e^69, so that the powers which densities take of it stay finite."""
    return logarithmic(variable(-69 if log_value < -69 else 69 if log_value > 69 else log_value, by_t, by_s))


cdef class Density:
    cdef Loops loops
    cdef Link link
    cdef readonly bint has_dispersion, is_truncated, is_inflated

    cdef void evaluate(self, Batch* batch, bint with_normaliser) noexcept nogil


cdef dict densities_by_link(Loops loops, bint (*has_link)(Link) noexcept nogil, bint has_dispersion)
