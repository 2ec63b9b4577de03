"""The loops of `on_records` over a chunk of records or a run of levels, in either precision."""

from libc.string cimport memcpy

from hbcore._native.base.lanes cimport (
    MOST_LANES, Lanes, Value, add_by_lane, clear, inner, n_lanes, over_lanes, product, times)
from hbcore._native.base.simd cimport axpy, cloned_void
from hbcore._native.linalg.dense cimport multiply

cdef float SIGNS[256][MOST_LANES]
cdef int octet, bit
for octet in range(256):
    for bit in range(MOST_LANES):
        SIGNS[octet][bit] = 1 - 2 * ((octet >> bit) & 1)


cdef inline void gather(Term f, Step s, Py_ssize_t k, Value* x) noexcept nogil:
    cdef Value* direction = <Value*>f.direction
    cdef Link link = s.links[0]
    cdef Py_ssize_t i, a
    for i in range(s.first, s.stop):
        for a in range(k):
            x[a] = times(link.Z[i * k + a], direction[link.codes[i] * k + a])
            (<Value*>s.fitted)[(i - s.first) * s.t + f.traits[a]] += x[a]


cdef inline void scatter(Term f, Step s, Py_ssize_t k, Value* x) noexcept nogil:
    cdef Value* image = <Value*>f.image
    cdef Value* weighted = <Value*>s.weighted
    cdef Link link = s.links[0]
    cdef Py_ssize_t i, a
    if f.n_levels == 1:  # in registers, or each record would wait for the one before
        clear(x, k)
        for i in range(s.first, s.stop):
            for a in range(k):
                x[a] += times(link.Z[i * k + a], weighted[(i - s.first) * s.t + f.traits[a]])
        for a in range(k):
            image[a] += x[a]
        return
    for i in range(s.first, s.stop):
        for a in range(k):
            x[a] = times(link.Z[i * k + a], weighted[(i - s.first) * s.t + f.traits[a]])
            image[link.codes[i] * k + a] += x[a]


cdef inline void weigh(Step s, Py_ssize_t i, Py_ssize_t t, const Value* x, Value* out) noexcept nogil:
    cdef Py_ssize_t a
    if s.kinds == NULL:
        product(s.precisions, x, t, out)
    else:
        product(s.precisions + s.kinds[i] * t * t, x, t, out)
        for a in range(t):
            out[a] = times(s.weights[i], out[a])


cdef struct Plain:
    const int* codes
    void* direction
    void* image


cdef inline Plain plain_link(Step s, Py_ssize_t j) noexcept nogil:
    """To hold in registers, since most models have two."""
    if j >= s.n_links:
        return Plain(NULL, NULL, NULL)
    return Plain(s.links[j].codes, s.links[j].term.direction, s.links[j].term.image)


cdef inline Value fit(Term f, Step s, Py_ssize_t t, Value* x) noexcept nogil:
    """Add the plain links to the fitted values, multiply those by inv(R), and return their quadratic form."""
    cdef Value* w = x + t
    cdef Value total
    cdef Plain one = plain_link(s, 0), two = plain_link(s, 1)
    cdef Py_ssize_t i, j, a
    clear(&total, 1)
    for i in range(s.first, s.stop):
        clear(x, t)
        if s.fitted != NULL:
            for a in range(t):
                x[a] = (<Value*>s.fitted)[(i - s.first) * t + a]
        if s.n_links > 1:
            for a in range(t):
                x[a] += (<Value*>one.direction)[one.codes[i] * t + a] + (<Value*>two.direction)[two.codes[i] * t + a]
        for j in range(2 * (s.n_links > 1), s.n_links):
            for a in range(t):
                x[a] += (<Value*>s.links[j].term.direction)[s.links[j].codes[i] * t + a]
        weigh(s, i, t, x, w)
        total += inner(x, w, t)
        for a in range(t):
            (<Value*>s.weighted)[(i - s.first) * t + a] = w[a]
        if s.absorbed != NULL:
            for a in range(t):
                (<Value*>f.image)[s.absorbed[i] * t + a] += w[a]
    return total


cdef inline void spread(Term f, Step s, Py_ssize_t t, Value* x) noexcept nogil:
    """Add what the absorbed term fits to the weighted values, and those to the images of the plain links."""
    cdef Value* weighted
    cdef Plain one = plain_link(s, 0), two = plain_link(s, 1)
    cdef Py_ssize_t i, j, a
    for i in range(s.first, s.stop):
        weighted = <Value*>s.weighted + (i - s.first) * t
        clear(x, t)
        if s.absorbed != NULL:
            weigh(s, i, t, <Value*>f.direction + s.absorbed[i] * t, x)
        elif s.fitted != NULL:
            weigh(s, i, t, <Value*>s.fitted + (i - s.first) * t, x)
        for a in range(t):
            x[a] += weighted[a]
            weighted[a] = x[a]
        if s.n_links > 1:
            for a in range(t):
                (<Value*>one.image)[one.codes[i] * t + a] += x[a]
                (<Value*>two.image)[two.codes[i] * t + a] += x[a]
        for j in range(2 * (s.n_links > 1), s.n_links):
            for a in range(t):
                (<Value*>s.links[j].term.image)[s.links[j].codes[i] * t + a] += x[a]


cdef inline Value absorb(Term f, Step s, Py_ssize_t k, Value* x) noexcept nogil:
    cdef Value* image = <Value*>f.image
    cdef Value total
    cdef Py_ssize_t i, a
    clear(&total, 1)
    for i in range(s.first, s.stop):
        product(f.N + i * k * k, image + i * k, k, x)
        total -= inner(x, image + i * k, k)
        for a in range(k):
            (<Value*>f.direction)[i * k + a] = -x[a]
    clear(image + s.first * k, (s.stop - s.first) * k)
    return total


cdef inline Value aim(Term f, Step s, Py_ssize_t k, Value* x) noexcept nogil:
    """Finish the last step, and find the next direction and the prior's part of its image."""
    cdef Value* direction = <Value*>f.direction
    cdef Value* image = <Value*>f.image
    cdef Value* heading = <Value*>f.heading
    cdef Value* y = x + k
    cdef Value* z = y + k
    cdef Value total, length = (<Value*>s.scratch)[0], kept = (<Value*>s.scratch)[1]
    cdef Py_ssize_t i, a, own, sire, dam
    cdef double b
    clear(&total, 1)
    for i in range(s.first, s.stop):
        own, sire, dam, b = i * k, f.parents[2 * i] * k, f.parents[2 * i + 1] * k, f.b[i]
        for a in range(k):
            x[a] = times(0.5, direction[sire + a] + direction[dam + a])
        product(f.G, x, k, y)
        for a in range(k):
            z[a] = (<Value*>f.residual)[own + a]
            if s.has_kept:
                z[a] += kept * heading[own + a]
                heading[own + a] = z[a]
            y[a] = z[a] + times(b, y[a])
        product(f.N + own * k, y, k, z)
        for a in range(k):
            if s.has_length:
                (<Value*>f.solution)[own + a] += length * direction[own + a]
            direction[own + a], x[a] = z[a], z[a] - x[a]
        product(f.G, x, k, y)
        for a in range(k):
            y[a] = times(b, y[a])
            image[own + a] = y[a]
        total += inner(x, y, k)
        for a in range(k):
            image[sire + a] -= times(0.5, y[a])
            image[dam + a] -= times(0.5, y[a])
    return total


cdef inline Value advance(Term f, Step s, Py_ssize_t k, Value* x) noexcept nogil:
    cdef Value* image = <Value*>f.image
    cdef Value* residual = <Value*>f.residual
    cdef Value* y = x + k
    cdef Value* z = y + k
    cdef Value total, length = (<Value*>s.scratch)[0]
    cdef Py_ssize_t i, a, own, sire, dam
    clear(&total, 1)
    for i in range(s.stop - 1, s.first - 1, -1):
        own, sire, dam = i * k, f.parents[2 * i] * k, f.parents[2 * i + 1] * k
        product(f.N + own * k, image + own, k, x)
        product(f.G, x, k, y)
        for a in range(k):
            z[a] = residual[own + a] - length * image[own + a]
            residual[own + a], y[a] = z[a], times(f.b[i] / 2, y[a])
        product(f.N + own * k, z, k, x)
        for a in range(k):
            image[sire + a] += y[a]
            image[dam + a] += y[a]
        total += inner(x, z, k)
    return total


cdef inline void noise(Term f, Step s, Py_ssize_t i, Py_ssize_t k, Value* x, Value* out) noexcept nogil:
    """With the covariance inv(N)."""
    cdef Py_ssize_t a
    for a in range(k):
        if Value is double:
            x[a] = SIGNS[s.octets[i * k + a]][0]
        else:
            memcpy(x + a, SIGNS[s.octets[i * k + a]], sizeof(Value))
    product(f.roots + i * k * k, x, k, out)


cdef inline Value* part_in_common(Term f, Py_ssize_t one, Py_ssize_t mate, Py_ssize_t k, Value* x) noexcept nogil:
    """A parent's direction; or only what it inherits, if it comes too late to be an ancestor of its mate."""
    cdef Py_ssize_t sire = f.parents[2 * mate], dam = f.parents[2 * mate + 1]
    if one == mate or one <= sire < f.n_levels or one <= dam < f.n_levels:
        return <Value*>f.direction + one * k
    return <Value*>f.image + one * k


cdef inline void inherit(Term f, Step s, Py_ssize_t k, Value* x) noexcept nogil:
    """See `Passes.variances`. The direction is a draw, and the image the part of it that comes from the parents."""
    cdef Value* direction = <Value*>f.direction
    cdef Value* y = x + k
    cdef Value* z = y + k
    cdef Value* left
    cdef Value* right
    cdef double[3 * NARROW * NARROW] local
    cdef double* T = &local[0] if k <= NARROW else s.blocks
    cdef double* S = T + k * k
    cdef double* own
    cdef Py_ssize_t i, a, c, sire, dam, area = k * k
    for i in range(s.first, s.stop):
        sire, dam, own = f.parents[2 * i], f.parents[2 * i + 1], s.sums + i * area
        multiply(f.N + i * area, False, f.G, False, k, T)
        for a in range(area):
            T[a], S[a] = T[a] * f.b[i] / 2, s.sums[sire * area + a] + s.sums[dam * area + a]
        if max(sire, dam) < f.n_levels:
            left, right = part_in_common(f, sire, dam, k, x), part_in_common(f, dam, sire, k, x)
            for a in range(k):
                for c in range(a + 1):
                    S[a * k + c] += over_lanes(left[a] * right[c] + left[c] * right[a]) / n_lanes(Value is not double)
                    S[c * k + a] = S[a * k + c]
        multiply(T, False, S, False, k, S + area)
        multiply(S + area, False, T, True, k, own)
        axpy(1, f.N + i * area, own, area)
        noise(f, s, i, k, x, y)
        product(f.N + i * area, y, k, z)
        for a in range(k):
            x[a] = direction[sire * k + a] + direction[dam * k + a]
        product(T, x, k, y)
        for a in range(k):
            direction[i * k + a], (<Value*>f.image)[i * k + a] = y[a] + z[a], y[a]


cdef inline void measure(Term f, Step s, Py_ssize_t k, Value* x) noexcept nogil:
    """See `add_products`. Here G has the weights, the heading is the old items, and the solution their products."""
    cdef Value new, term, square = (<Value*>s.scratch)[0], with_old = (<Value*>s.scratch)[1]
    cdef Py_ssize_t i, c, a, item
    for c in range(s.t):
        for i in range(s.first, s.stop):
            item, new = i * s.t + c, times(f.G[c * k], (<Value*>f.direction)[i * k])
            for a in range(1, k):
                new += times(f.G[c * k + a], (<Value*>f.direction)[i * k + a])
            term = square * new * new
            if s.has_kept:
                term += (<Value*>f.solution)[item] + with_old * new * (<Value*>f.heading)[item]
            if s.sums == NULL:
                (<Value*>f.solution)[item], (<Value*>f.heading)[item] = term, new
            else:
                s.sums[2 * item] += over_lanes(term)
                s.sums[2 * item + 1] += over_lanes(term * term)


cdef inline void run_task(Task task, Term f, Step s, Py_ssize_t k, Value* x) noexcept nogil:
    cdef Py_ssize_t i
    if task == GATHER:
        gather(f, s, k, x)
    elif task == SCATTER:
        scatter(f, s, k, x)
    elif task == FIT:
        add_by_lane(fit(f, s, k, x), s.totals)
    elif task == SPREAD:
        spread(f, s, k, x)
    elif task == ABSORB:
        add_by_lane(absorb(f, s, k, x), s.totals)
    elif task == AIM:
        add_by_lane(aim(f, s, k, x), s.totals)
    elif task == ADVANCE:
        add_by_lane(advance(f, s, k, x), s.totals)
    elif task == MEASURE:
        measure(f, s, k, x)
    elif task == INHERIT:
        inherit(f, s, k, x)
    else:
        for i in range(s.first, s.stop):
            noise(f, s, i, k, x, <Value*>f.residual + i * k)


cdef inline void run_at_width(Task task, const Term* f, const Step* s, Value* scratch) noexcept nogil:
    cdef Value[3 * NARROW] local
    cdef Py_ssize_t k = s.t if task == FIT or task == SPREAD else f.k
    if k == 1:
        run_task(task, f[0], s[0], 1, &local[0])
    elif k == 2:
        run_task(task, f[0], s[0], 2, &local[0])
    elif k == NARROW:
        run_task(task, f[0], s[0], NARROW, &local[0])
    else:
        run_task(task, f[0], s[0], k, scratch + 2)


cdef inline void run_in_precision(Task task, const Term* f, const Step* s, bint is_single) noexcept nogil:
    if is_single:
        run_at_width(task, f, s, <Lanes*>s.scratch)
    else:
        run_at_width(task, f, s, <double*>s.scratch)


# The hottest loops have functions of their own, or the compiler would keep their counters in memory.

cdef cloned_void run_fit(const Term* f, const Step* s, bint is_single) noexcept nogil:
    run_in_precision(FIT, f, s, is_single)


cdef cloned_void run_spread(const Term* f, const Step* s, bint is_single) noexcept nogil:
    run_in_precision(SPREAD, f, s, is_single)


cdef cloned_void run_aim(const Term* f, const Step* s, bint is_single) noexcept nogil:
    run_in_precision(AIM, f, s, is_single)


cdef cloned_void run_advance(const Term* f, const Step* s, bint is_single) noexcept nogil:
    run_in_precision(ADVANCE, f, s, is_single)


cdef cloned_void run_other(Task task, const Term* f, const Step* s, bint is_single) noexcept nogil:
    if task > ADVANCE:  # so that the others are not compiled again
        run_in_precision(task, f, s, is_single)


cdef void run(Task task, const Term* f, const Step* s, bint is_single) noexcept nogil:
    if task == FIT:
        run_fit(f, s, is_single)
    elif task == SPREAD:
        run_spread(f, s, is_single)
    elif task == AIM:
        run_aim(f, s, is_single)
    elif task == ADVANCE:
        run_advance(f, s, is_single)
    else:
        run_other(task, f, s, is_single)
