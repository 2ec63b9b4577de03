# The loop over censored rows. A family's file includes it after "loops.pxi", and defines:
#
#   log_tails(y, mean, dispersion)    the logs of the probabilities below and above y


cdef inline void tails_at(density.Order order, const Means* means, density.Batch* b) noexcept nogil:
    cdef double by_t = b.by_t[<int>density.DISPERSION], by_s = b.by_s[<int>density.DISPERSION]
    cdef links.Linked mean, dispersion, tails
    cdef Py_ssize_t i
    for i in range(b.n):
        dispersion = density.dispersion_at(b.eta[<int>density.DISPERSION][i], by_t, by_s)
        mean = load_mean(means, i)
        if order == density.VALUES:  # no derivatives were stored, and a series looks at them to decide when to stop
            mean.value, mean.log = jets.constant(mean.value.value), jets.constant(mean.log.value)
            mean.log_complement = jets.constant(mean.log_complement.value)
        tails = log_tails(b.y[i], mean, dispersion)
        density.store(tails.log, order, &b.result, i)
        density.store(tails.log_complement, order, &b.spare, i)


cdef cloned_void write_tails(links.Link link, density.Batch* batch) noexcept nogil:
    cdef Means means
    find_means(link, NULL, batch, &means)
    if batch.order == density.VALUES:
        tails_at(density.VALUES, &means, batch)
    else:
        tails_at(density.WHOLE, &means, batch)


cdef void tails_of(links.Link link, density.Batch* batch) noexcept nogil:
    write_tails(link, batch)


DENSITIES = density.densities_by_link(density.Loops(run, write_density, add_normaliser, tails_of), has_link,
                                      Distribution)
