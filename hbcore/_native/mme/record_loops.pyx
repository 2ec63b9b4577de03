"""The loops of `on_records` over a chunk of records or a run of levels, in either precision."""

from libc.string cimport memcpy

from hbcore._native.base.cache cimport prefetch
from hbcore._native.base.lanes cimport (
    MOST_LANES, Lanes, Value, add_by_lane, clear, entry_times, inner, over_lanes, product, times)
from hbcore._native.base.simd cimport cloned_void

cdef enum:
    AHEAD = 24  # animals, by which a sire is fetched early

cdef float SIGNS[256][MOST_LANES]
cdef int octet, bit
for octet in range(256):
    for bit in range(MOST_LANES):
        SIGNS[octet][bit] = 1 - 2 * ((octet >> bit) & 1)


cdef inline void gather(Term f, Step s, Py_ssize_t k, Value* x) noexcept nogil:
    cdef Value* direction = <Value*>f.direction
    cdef Value* fitted = <Value*>s.fitted
    cdef Link link = s.source[0]
    cdef Py_ssize_t i, a
    for i in range(s.first, s.stop):
        for a in range(k):
            x[a] = direction[link.codes[i] * k + a]
            if link.Z == NULL:
                fitted[(i - s.first) * k + a] += x[a]
            else:
                fitted[(i - s.first) * s.t + f.traits[a]] += times(link.Z[i * k + a], x[a])


cdef inline void scatter(Term f, Step s, Py_ssize_t k, Value* x) noexcept nogil:
    cdef Value* image = <Value*>f.image
    cdef Value* weighted = <Value*>s.relayed
    cdef Link link = s.source[0]
    cdef Py_ssize_t i, a
    if link.Z == NULL:
        for i in range(s.first, s.stop):
            for a in range(k):
                image[link.codes[i] * k + a] += weighted[(i - s.first) * k + a]
    elif f.n_levels == 1:  # in registers, or each record would wait for the one before
        clear(x, k)
        for i in range(s.first, s.stop):
            for a in range(k):
                x[a] += times(link.Z[i * k + a], weighted[(i - s.first) * s.t + f.traits[a]])
        for a in range(k):
            image[a] += x[a]
    else:
        for i in range(s.first, s.stop):
            for a in range(k):
                x[a] = times(link.Z[i * k + a], weighted[(i - s.first) * s.t + f.traits[a]])
                image[link.codes[i] * k + a] += x[a]


cdef inline void relay(Step s, Py_ssize_t t, bint is_simple, Value* x) noexcept nogil:
    """Multiply the source's fitted values and any others by inv(R), add the weighted ones, and pass that to the target.

    It `is_simple` if there are both links, no other fitted values, and one kind of record.
    """
    cdef bint gathers = is_simple or s.source != NULL, scatters = is_simple or s.target != NULL
    cdef const int* sources = s.source.codes if gathers else NULL
    cdef const int* targets = s.target.codes if scatters else NULL
    cdef Value* direction = <Value*>s.source.term.direction if gathers else NULL
    cdef Value* image = <Value*>s.target.term.image if scatters else NULL
    cdef Value* w = x + t
    cdef Py_ssize_t i, a, own
    for i in range(s.first, s.stop):
        own = (i - s.first) * t
        clear(x, t)
        if gathers:
            for a in range(t):
                x[a] = direction[sources[i] * t + a]
        if not is_simple and s.fitted != NULL:
            for a in range(t):
                x[a] += (<Value*>s.fitted)[own + a]
        if is_simple or s.kinds == NULL:
            product(s.precisions, 0, x, t, w)
        else:
            product(s.precisions, s.kinds[i], x, t, w)
            for a in range(t):
                w[a] = times(s.weights[i], w[a])
        for a in range(t):
            w[a] += (<Value*>s.weighted)[own + a]
            (<Value*>s.relayed)[own + a] = w[a]
        if scatters:
            for a in range(t):
                image[targets[i] * t + a] += w[a]


cdef inline void absorb(Term f, Step s, Py_ssize_t k, Value* x) noexcept nogil:
    cdef Py_ssize_t i, a
    for i in range(s.first, s.stop):
        product(f.N, i, <Value*>f.image + i * k, k, x)
        for a in range(k):
            (<Value*>f.direction)[i * k + a] = -x[a]


cdef inline void lift(Term f, Step s, Py_ssize_t k, Value* x) noexcept nogil:
    """Absorb each level into its animal, with no pass over their records. The residual is NULL, or the side.

    The records' block is inv(N) - G, so of the level's image r they leave G N r for the animal.
    """
    cdef Py_ssize_t i, a
    for i in range(s.first, s.stop):
        product(f.N, i, <Value*>f.image + i * k, k, x)
        product(f.G, 0, x, k, x + k)
        for a in range(k):
            if f.residual != NULL:
                x[k + a] -= (<Value*>f.residual)[i * k + a]
            (<Value*>s.of_lines)[s.owners[i] * k + a] += x[k + a]


cdef inline void lower(Term f, Step s, Py_ssize_t k, Value* x) noexcept nogil:
    """Then its direction and its animal's u sum to N (G u - r), which replaces r. Any solution gets its own."""
    cdef Value* u
    cdef Py_ssize_t i, a
    for i in range(s.first, s.stop):
        u = <Value*>s.of_lines + s.owners[i] * k
        product(f.G, 0, u, k, x)
        for a in range(k):
            x[a] -= (<Value*>f.image)[i * k + a]
        product(f.N, i, x, k, x + k)
        for a in range(k):
            (<Value*>f.image)[i * k + a] = x[k + a]
            if f.solution != NULL:
                (<Value*>f.solution)[i * k + a] = x[k + a] - u[a]


cdef inline void take_tie(Term f, Py_ssize_t i, bint is_to_dam, const Value* x, Py_ssize_t k,
                          Value* out) noexcept nogil:
    """Subtract a level's tie times its dam's x; or for the dam, the transpose times its own."""
    cdef Py_ssize_t a, c
    for a in range(k):
        for c in range(k):
            out[a] -= entry_times(f.ties, i * k * k + (c * k + a if is_to_dam else a * k + c), x[c])


cdef inline void solve_animal(Term f, Step s, Py_ssize_t i, Py_ssize_t k, Value* x, Value* u) noexcept nogil:
    """From the sum of its parents' directions in u to its own, and to what it adds to the image of each in x."""
    cdef Value* y = x + k
    cdef double half = f.b[i] / 2
    cdef Py_ssize_t a
    product(f.G, 0, u, k, x)
    for a in range(k):
        x[a] = times(half, x[a])
        y[a] = x[a] - (<Value*>s.of_lines)[i * k + a]
    product(f.N, i, y, k, u)
    product(f.G, 0, u, k, y)
    for a in range(k):
        x[a] = times(0.5, x[a]) - times(half, y[a])


cdef inline void climb(Term f, Step s, Py_ssize_t k, Value* x) noexcept nogil:
    """Eliminate the animals of whole maternal lines from the youngest, each as if its dam's direction were zero."""
    cdef Value* u = x + 2 * k
    cdef Py_ssize_t i, a, dam
    for i in range(s.stop - 1, s.first - 1, -1):
        prefetch(<Value*>f.direction + f.parents[2 * max(i - AHEAD, 0)] * k)
        dam = f.parents[2 * i + 1]
        if s.first <= dam < s.stop:
            for a in range(k):
                u[a] = (<Value*>f.direction)[f.parents[2 * i] * k + a]
            solve_animal(f, s, i, k, x, u)
            if f.ties != NULL:
                for a in range(k):
                    u[a] = -u[a]
                take_tie(f, i, True, u, k, x)
            for a in range(k):
                (<Value*>s.of_lines)[dam * k + a] += x[a]


cdef inline void descend(Term f, Step s, Py_ssize_t k, Value* x) noexcept nogil:
    """Then solve for them from the oldest, and add their priors to the images of the parents that are kept."""
    cdef Value* u = x + 2 * k
    cdef Value* of_dam
    cdef Py_ssize_t i, a, sire, dam
    for i in range(s.first, s.stop):
        prefetch(<Value*>f.image + f.parents[2 * min(i + AHEAD, s.stop - 1)] * k)
        sire, dam = f.parents[2 * i], f.parents[2 * i + 1]
        of_dam = <Value*>(s.of_lines if <size_t>(dam - s.first) < <size_t>(s.stop - s.first) else f.direction) + dam * k
        for a in range(k):
            u[a] = (<Value*>f.direction)[sire * k + a] + of_dam[a]
        if f.ties != NULL and dam >= s.first_tied:
            for a in range(k):
                x[a] = -of_dam[a]
            take_tie(f, i, False, x, k, <Value*>s.of_lines + i * k)
        solve_animal(f, s, i, k, x, u)
        for a in range(k):
            (<Value*>s.of_lines)[i * k + a] = u[a]
            (<Value*>f.image)[sire * k + a] += x[a]
        if dam < s.first:
            for a in range(k):
                (<Value*>f.image)[dam * k + a] += x[a]


cdef inline void aim(Term f, Step s, Py_ssize_t k, Value* x) noexcept nogil:
    """Finish the last step, and find the next direction and the prior's part of its image."""
    cdef Value* direction = <Value*>f.direction
    cdef Value* image = <Value*>f.image
    cdef Value* heading = <Value*>f.heading
    cdef Value* y = x + k
    cdef Value* z = y + k
    cdef Value length = (<Value*>s.scratch)[0], kept = (<Value*>s.scratch)[1]
    cdef Py_ssize_t i, a, own, sire, dam
    cdef double b
    for i in range(s.first, s.stop):
        own, sire, dam, b = i * k, f.parents[2 * i] * k, f.parents[2 * i + 1] * k, f.b[i]
        for a in range(k):
            x[a] = times(0.5, direction[sire + a] + direction[dam + a])
        product(f.G, 0, x, k, y)
        for a in range(k):
            z[a] = (<Value*>f.residual)[own + a]
            if s.has_kept:
                z[a] += kept * heading[own + a]
                heading[own + a] = z[a]
            y[a] = z[a] + times(b, y[a])
        if f.ties != NULL:
            take_tie(f, i, False, direction + dam, k, y)
        product(f.N, i, y, k, z)
        for a in range(k):
            if s.has_length:
                (<Value*>f.solution)[own + a] += length * direction[own + a]
            direction[own + a], x[a] = z[a], z[a] - x[a]
        product(f.G, 0, x, k, y)
        for a in range(k):
            y[a] = times(b, y[a])
            image[own + a] = y[a]
        for a in range(k):
            image[sire + a] -= times(0.5, y[a])
            image[dam + a] -= times(0.5, y[a])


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
        product(f.N, i, image + own, k, x)
        product(f.G, 0, x, k, y)
        if f.ties != NULL:
            take_tie(f, i, True, x, k, image + dam)
        for a in range(k):
            z[a] = residual[own + a] - length * image[own + a]
            residual[own + a], y[a] = z[a], times(f.b[i] / 2, y[a])
        product(f.N, i, z, k, x)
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
    product(f.roots, i, x, k, out)


cdef inline Value* part_in_common(Term f, Step s, Py_ssize_t one, Py_ssize_t mate, Py_ssize_t k,
                                  Value* x) noexcept nogil:
    """A parent's direction; or only what it inherits, if it cannot be an ancestor of its mate."""
    if one == mate or s.depths[one] < s.depths[mate]:
        return <Value*>f.direction + one * k
    return <Value*>f.image + one * k


cdef inline void inherit(Term f, Step s, Py_ssize_t k, Value* x) noexcept nogil:
    """See `Passes.add_mates`. The direction is a draw, and the image the part of it that comes from the parents."""
    cdef Value* direction = <Value*>f.direction
    cdef Value* inherited = <Value*>f.image
    cdef Value* y = x + k
    cdef Value* z = y + k
    cdef Value* left
    cdef Value* right
    cdef Py_ssize_t i, a, c, sire, dam
    for i in range(s.first, s.stop):
        prefetch(inherited + f.parents[2 * min(i + AHEAD, s.stop - 1)] * k)
        sire, dam = f.parents[2 * i], f.parents[2 * i + 1]
        if max(sire, dam) < f.n_levels:
            left, right = part_in_common(f, s, sire, dam, k, x), part_in_common(f, s, dam, sire, k, x)
            for a in range(k):
                for c in range(k):
                    s.sums[(i * k + a) * k + c] += over_lanes(left[a] * right[c])
        for a in range(k):
            x[a] = times(f.b[i] / 2, direction[sire * k + a] + direction[dam * k + a])
        product(f.G, 0, x, k, y)
        if f.ties != NULL:
            take_tie(f, i, False, direction + dam * k, k, y)
        product(f.N, i, y, k, inherited + i * k)
        noise(f, s, i, k, x, y)
        product(f.N, i, y, k, z)
        for a in range(k):
            direction[i * k + a] = inherited[i * k + a] + z[a]


cdef inline void measure(Term f, Step s, Py_ssize_t k, Value* x) noexcept nogil:
    """See `add_products`. Here G has the weights, the heading is the old x, and the solution the running total."""
    cdef const Value* multiples = <Value*>s.scratch
    cdef Value new, old, term
    cdef Py_ssize_t i, c, a, item
    for i in range(s.first, s.stop):
        for c in range(s.t):
            item, new = i * s.t + c, entry_times(f.G, c * k, (<Value*>f.direction)[i * k])
            old = entry_times(f.G, c * k, (<Value*>f.heading)[i * k])
            for a in range(1, k):
                new += entry_times(f.G, c * k + a, (<Value*>f.direction)[i * k + a])
                old += entry_times(f.G, c * k + a, (<Value*>f.heading)[i * k + a])
            term = multiples[0] * new * new + old * (multiples[1] * new + multiples[2] * old)
            if s.has_kept:
                term += (<Value*>f.solution)[item]
            if s.sums == NULL:
                (<Value*>f.solution)[item] = term
            else:
                s.sums[2 * item] += over_lanes(term)
                s.sums[2 * item + 1] += over_lanes(term * term)


cdef inline void run_task(Task task, Term f, Step s, Py_ssize_t k, Value* x) noexcept nogil:
    cdef Py_ssize_t i, a
    if task == GATHER:
        gather(f, s, k, x)
    elif task == SCATTER:
        scatter(f, s, k, x)
    elif task == RELAY and s.source != NULL and s.target != NULL and s.fitted == NULL and s.kinds == NULL:
        relay(s, k, True, x)
    elif task == RELAY:
        relay(s, k, False, x)
    elif task == ABSORB:
        absorb(f, s, k, x)
    elif task == LIFT:
        lift(f, s, k, x)
    elif task == LOWER:
        lower(f, s, k, x)
    elif task == CLIMB:
        climb(f, s, k, x)
    elif task == DESCEND:
        descend(f, s, k, x)
    elif task == FORM:
        i = s.first * k
        add_by_lane(inner(<Value*>f.direction + i, <Value*>f.image + i, s.stop * k - i), s.totals)
    elif task == AIM:
        aim(f, s, k, x)
    elif task == ADVANCE:
        add_by_lane(advance(f, s, k, x), s.totals)
    elif task == MEASURE:
        measure(f, s, k, x)
    elif task == INHERIT:
        inherit(f, s, k, x)
    else:
        for i in range(s.first, s.stop):
            noise(f, s, i, k, x, x + k)
            for a in range(k):
                (<Value*>f.residual)[i * k + a] += x[k + a]


cdef inline void run_at_width(Task task, const Term* f, const Step* s, Value* scratch) noexcept nogil:
    cdef Value[3 * NARROW] local
    cdef Py_ssize_t k = s.t if task == RELAY else f.k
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

cdef cloned_void run_relay(const Term* f, const Step* s, bint is_single) noexcept nogil:
    run_in_precision(RELAY, f, s, is_single)


cdef cloned_void run_climb(const Term* f, const Step* s, bint is_single) noexcept nogil:
    run_in_precision(CLIMB, f, s, is_single)


cdef cloned_void run_descend(const Term* f, const Step* s, bint is_single) noexcept nogil:
    run_in_precision(DESCEND, f, s, is_single)


cdef cloned_void run_aim(const Term* f, const Step* s, bint is_single) noexcept nogil:
    run_in_precision(AIM, f, s, is_single)


cdef cloned_void run_advance(const Term* f, const Step* s, bint is_single) noexcept nogil:
    run_in_precision(ADVANCE, f, s, is_single)


cdef cloned_void run_other(Task task, const Term* f, const Step* s, bint is_single) noexcept nogil:
    if task > ADVANCE:  # so that the others are not compiled again
        run_in_precision(task, f, s, is_single)


cdef void run(Task task, const Term* f, const Step* s, bint is_single) noexcept nogil:
    if task == RELAY:
        run_relay(f, s, is_single)
    elif task == CLIMB:
        run_climb(f, s, is_single)
    elif task == DESCEND:
        run_descend(f, s, is_single)
    elif task == AIM:
        run_aim(f, s, is_single)
    elif task == ADVANCE:
        run_advance(f, s, is_single)
    else:
        run_other(task, f, s, is_single)
