from hbcore._native.families.density cimport BATCH, Batch, Jets, Pass, load
from hbcore._native.families.links cimport POSITIVE_IDENTITY, Link, Linked

cdef enum:
    COMMON_LINKS = (1 << POSITIVE_IDENTITY) - 1
    LONG_DENSITY = 1 << 30  # among a family's LINKS: inlining even the common ones would gain little


cdef struct Means:
    Jets value, log, complement  # the last is log(1 - value)


cdef void find_means(Link link, const Pass* rows, const Batch* batch, Means* out) noexcept nogil


cdef inline double* output_at(double* output, Py_ssize_t start) noexcept nogil:
    return output if output == NULL else output + start


cdef inline Pass batch_of(const Pass* rows, Py_ssize_t start) noexcept nogil:
    """As many rows from there on as `Means` holds."""
    return Pass(min(rows.n - start, <Py_ssize_t>BATCH), rows.y + start, rows.trials + start, rows.eta + start,
                rows.unit, rows.log_dispersion, rows.log_shapes, output_at(rows.value, start),
                output_at(rows.score, start), output_at(rows.weight, start))


cdef inline Linked load_mean(const Means* means, Py_ssize_t i) noexcept nogil:
    cdef Linked mean
    mean.value, mean.log, mean.log_complement = load(&means.value, i), load(&means.log, i), load(&means.complement, i)
    return mean
