# The loops over rows, which a family's file includes so that its log-density is inlined in them. It defines:
#
#   LINKS                                             a bit for each link that it takes
#   log_density(y, trials, mean, dispersion, shapes)  the terms that depend on the mean
#   log_normaliser(y, dispersion, shapes)             the other terms that depend on the dispersion or the shapes
#
# The conditions below are on constants, so each set of outputs gets a vectorised loop of its own. Each common link is
# inlined in one set of loops. A further set serves all the others, and reads their `Means` from memory.
# LINKS must be an enum: gcc would inline the density for every link before it saw through a function.

from hbcore._native.base.simd cimport cloned_void
from hbcore._native.families cimport density, jets, links
from hbcore._native.families.means cimport COMMON_LINKS, LONG_DENSITY, Means, batch_of, find_means, load_mean


cdef enum:
    INLINED = LINKS & COMMON_LINKS * (1 - LINKS // LONG_DENSITY)


cdef inline links.Linked mean_at(links.Link link, const Means* means, Py_ssize_t i, jets.Jet eta,
                                 double unit) noexcept nogil:
    """Only the family's own links are named, since the compiler inlines first and discards afterwards."""
    cdef links.Linked mean
    if INLINED & 1 << links.LOGIT and link == links.LOGIT:
        return links.logit(eta)
    if INLINED & 1 << links.PROBIT and link == links.PROBIT:
        return links.probit(eta)
    if INLINED & 1 << links.CLOGLOG and link == links.CLOGLOG:
        return links.cloglog(eta)
    if INLINED & 1 << links.LOG and link == links.LOG:
        return links.logarithmic(eta)
    if INLINED & 1 << links.IDENTITY and link == links.IDENTITY:
        mean.value, mean.log, mean.log_complement = jets.scale(unit, eta), jets.constant(0), jets.constant(0)
        return mean
    return load_mean(means, i)


cdef inline jets.Jet row_of(links.Link link, const Means* means, const density.Pass* rows, links.Linked dispersion,
                            density.Shapes shapes, Py_ssize_t i) noexcept nogil:
    cdef links.Linked mean = mean_at(link, means, i, jets.variable(rows.eta[i], 1, 0), rows.unit)
    return log_density(rows.y[i], rows.trials[i], mean, dispersion, shapes)


cdef inline void run_with(links.Link link, const Means* means, density.Pass rows) noexcept nogil:
    cdef links.Linked dispersion = density.dispersion_at(rows.log_dispersion, 0, 0)
    cdef density.Shapes shapes = density.shapes_at(rows.log_shapes, NULL)
    cdef jets.Jet row
    cdef Py_ssize_t i
    if rows.weight != NULL:
        for i in range(rows.n):
            row = row_of(link, means, &rows, dispersion, shapes, i)
            rows.score[i], rows.weight[i] = row.t, -row.tt
    elif rows.score == NULL:
        for i in range(rows.n):
            rows.value[i] = row_of(link, means, &rows, dispersion, shapes, i).value
    elif rows.value == NULL:
        for i in range(rows.n):
            rows.score[i] = row_of(link, means, &rows, dispersion, shapes, i).t
    else:
        for i in range(rows.n):
            row = row_of(link, means, &rows, dispersion, shapes, i)
            rows.value[i], rows.score[i] = row.value, row.t


cdef inline void write_at(density.Order order, links.Link link, const Means* means, density.Batch* b) noexcept nogil:
    cdef double mean_t = b.by_t[<int>density.MEAN], dispersion_t = b.by_t[<int>density.DISPERSION]
    cdef double mean_s = b.by_s[<int>density.MEAN], dispersion_s = b.by_s[<int>density.DISPERSION]
    cdef density.Shapes shapes = density.shapes_at(b.log_shapes, b.shapes_by_s)
    cdef double unit = b.unit
    cdef links.Linked mean, dispersion
    cdef Py_ssize_t i
    for i in range(b.n):
        dispersion = density.dispersion_at(b.eta[<int>density.DISPERSION][i], dispersion_t, dispersion_s)
        mean = mean_at(link, means, i, jets.variable(b.eta[<int>density.MEAN][i], mean_t, mean_s), unit)
        density.store(log_density(b.y[i], b.trials[i], mean, dispersion, shapes), order, &b.result, i)


cdef inline void normalise_at(density.Order order, density.Batch* b) noexcept nogil:
    cdef double by_t = b.by_t[<int>density.DISPERSION], by_s = b.by_s[<int>density.DISPERSION]
    cdef density.Shapes shapes = density.shapes_at(b.log_shapes, b.shapes_by_s)
    cdef jets.Jet row
    cdef Py_ssize_t i
    for i in range(b.n):
        row = log_normaliser(b.y[i], density.dispersion_at(b.eta[<int>density.DISPERSION][i], by_t, by_s), shapes)
        density.store(jets.add(density.load(&b.result, i), row), order, &b.result, i)


cdef cloned_void normalise(density.Batch* batch) noexcept nogil:
    if batch.order == density.VALUES:
        normalise_at(density.VALUES, batch)
    elif batch.order == density.SLOPES:
        normalise_at(density.SLOPES, batch)
    else:
        normalise_at(density.WHOLE, batch)


cdef inline void work_with(links.Link link, const Means* means, const density.Pass* rows,
                           density.Batch* batch) noexcept nogil:
    if rows != NULL:
        run_with(link, means, rows[0])
    elif batch.order == density.VALUES:
        write_at(density.VALUES, link, means, batch)
    elif batch.order == density.SLOPES:
        write_at(density.SLOPES, link, means, batch)
    else:
        write_at(density.WHOLE, link, means, batch)


cdef cloned_void work(links.Link link, const density.Pass* rows, density.Batch* batch) noexcept nogil:
    cdef Means means
    if INLINED & 1 << links.LOGIT and link == links.LOGIT:
        work_with(links.LOGIT, NULL, rows, batch)
    elif INLINED & 1 << links.PROBIT and link == links.PROBIT:
        work_with(links.PROBIT, NULL, rows, batch)
    elif INLINED & 1 << links.CLOGLOG and link == links.CLOGLOG:
        work_with(links.CLOGLOG, NULL, rows, batch)
    elif INLINED & 1 << links.LOG and link == links.LOG:
        work_with(links.LOG, NULL, rows, batch)
    elif INLINED & 1 << links.IDENTITY and link == links.IDENTITY:
        work_with(links.IDENTITY, NULL, rows, batch)
    elif LINKS & ~INLINED:
        find_means(link, rows, batch, &means)
        work_with(links.N_LINKS, &means, rows, batch)


cdef void run(links.Link link, const density.Pass* rows) noexcept nogil:
    cdef density.Pass part
    cdef Py_ssize_t start = 0
    if INLINED & 1 << link:
        work(link, rows, NULL)
        return
    while start < rows.n:
        part = batch_of(rows, start)
        work(link, &part, NULL)
        start += part.n


cdef void write_density(links.Link link, density.Batch* batch) noexcept nogil:
    work(link, NULL, batch)


cdef void add_normaliser(density.Batch* batch) noexcept nogil:
    normalise(batch)


cdef bint has_link(links.Link link) noexcept nogil:
    return LINKS & 1 << link != 0


DENSITIES = density.densities_by_link(density.Loops(run, write_density, add_normaliser, NULL), has_link, Distribution)
