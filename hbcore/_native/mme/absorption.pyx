"""Elimination of the block-diagonal factor, with the loop over its levels innermost so that it is vectorised.

Level j has the diagonal block D and the coupling B to the other equations. With R the root of its relative
covariance, L L' = R' D R + (its prior precision) I and E = inv(L) R'. Absorbing the level subtracts (E B)' (E B) from
the other equations.
"""

from libc.math cimport sqrt
from libc.string cimport memcpy

from hbcore._native.base.simd cimport axpy, cloned_double, cloned_void, dot
from hbcore._native.base.threads cimport count_parts, first_of_part, run_parts
from hbcore._native.linalg cimport dense
from hbcore._native.linalg.cholesky cimport LogSum, add_log, sum_of
from hbcore._native.linalg.pattern cimport suits_blas, update_cost
from hbcore._native.mme.layout cimport Batch

cdef extern from *:
    ctypedef double* unshared "double* __restrict"  # no other argument overlaps it, so its loops are vectorised

cdef enum:
    CHUNK = 128  # slots factored at a time
    FEW = 8      # in a batch with fewer levels, the loop over its rows goes innermost
    BAND_COST = 300  # nanoseconds a batch that a band should take, since it must visit them all
    BRIEF = 300_000  # nanoseconds for a factorisation that threads cannot shorten


cdef struct Pass:
    void* absorption
    void* reduced
    double* blocks
    double* on_pattern


cdef inline void combine(double weight, const double* x, bint first, double* out, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t i
    if first:
        for i in range(n):
            out[i] = weight * x[i]
    else:
        axpy(weight, x, out, n)


cdef inline void add_product(double sign, const double* x, const double* y, bint first, double* out,
                             Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t i
    if first:
        for i in range(n):
            out[i] = sign * x[i] * y[i]
    else:
        for i in range(n):
            out[i] += sign * x[i] * y[i]


cdef inline void add_logs(LogSum* logs, const double* x, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n >> 2):
        add_log(logs, (x[4 * i] * x[4 * i + 1]) * (x[4 * i + 2] * x[4 * i + 3]))
    for i in range(n & ~3, n):
        add_log(logs, x[i])


cdef inline void factor_pairs(const double* root, const double* diagonal, const double* prior, Py_ssize_t stride,
                              Py_ssize_t n, unshared first, unshared below, unshared second, unshared e00,
                              unshared e01, unshared e10, unshared e11) noexcept nogil:
    """For k = 2, in one pass. The entries of inv(L) are first, below and second."""
    cdef double r00 = root[0], r01 = root[1], r10 = root[2], r11 = root[3], d00, d01, d11, upper, lower, cross
    cdef Py_ssize_t i
    for i in range(n):
        d00, d01, d11 = diagonal[i], diagonal[stride + i], diagonal[3 * stride + i]
        upper, lower = d00 * r00 + d01 * r10, d01 * r00 + d11 * r10
        first[i] = 1 / sqrt(r00 * upper + r10 * lower + prior[i])
        cross = (r01 * upper + r11 * lower) * first[i]
        upper, lower = d00 * r01 + d01 * r11, d01 * r01 + d11 * r11
        second[i] = 1 / sqrt(r01 * upper + r11 * lower - cross * cross + prior[i])
        below[i] = -cross * first[i] * second[i]
        e00[i], e01[i] = r00 * first[i], r10 * first[i]
        e10[i], e11[i] = r00 * below[i] + r01 * second[i], r10 * below[i] + r11 * second[i]


cdef inline void factor_chunk(const double* root, Py_ssize_t k, const double* diagonal, const double* prior,
                              Py_ssize_t stride, Py_ssize_t n, double* inverse, double* whitener, double* scratch,
                              LogSum* logs) noexcept nogil:
    cdef double* half = scratch
    cdef double* lower = scratch + k * k * CHUNK
    cdef double* entry
    cdef double* reciprocal
    cdef Py_ssize_t a, b, c, i
    if k == 2:
        factor_pairs(root, diagonal, prior, stride, n, inverse, inverse + 2 * stride, inverse + 3 * stride, whitener,
                     whitener + stride, whitener + 2 * stride, whitener + 3 * stride)
        add_logs(logs, inverse, n)
        add_logs(logs, inverse + 3 * stride, n)
        return
    for a in range(k):
        for b in range(k):
            for c in range(k):
                combine(root[c * k + b], diagonal + (a * k + c) * stride, c == 0, half + (a * k + b) * CHUNK, n)
    for a in range(k):
        reciprocal = inverse + (a * k + a) * stride
        for b in range(a + 1):
            entry = lower + (a * k + b) * CHUNK
            for c in range(k):
                combine(root[c * k + a], half + (c * k + b) * CHUNK, c == 0, entry, n)
            for c in range(b):
                add_product(-1, lower + (a * k + c) * CHUNK, lower + (b * k + c) * CHUNK, False, entry, n)
            if b < a:
                for i in range(n):
                    entry[i] *= inverse[(b * k + b) * stride + i]
        for i in range(n):
            reciprocal[i] = 1 / sqrt(entry[i] + prior[i])
        add_logs(logs, reciprocal, n)
        for b in range(a):
            entry = inverse + (a * k + b) * stride
            for c in range(b, a):
                add_product(-1, lower + (a * k + c) * CHUNK, inverse + (c * k + b) * stride, c == b, entry, n)
            for i in range(n):
                entry[i] *= reciprocal[i]
        for b in range(k):
            for c in range(a + 1):
                combine(root[b * k + c], inverse + (a * k + c) * stride, c == 0, whitener + (a * k + b) * stride, n)


cdef cloned_double factor_slots(Absorption self, const double* root) noexcept nogil:
    """Find inv(L) and E for every slot, and return the sum of log det(L L') over the levels."""
    cdef Py_ssize_t k = self.layout.k, n = self.layout.n_slots, chunk, start, size, i, a
    cdef LogSum logs = LogSum(0, 1)
    for chunk in range((n + CHUNK - 1) // CHUNK):
        start = chunk * CHUNK
        size = min(<Py_ssize_t>CHUNK, n - start)
        factor_chunk(root, k, self.coefficients.diagonal + start, self.prior + start, n, size,
                     self.inverse_root + start, self.whitener + start, self.room.scratch, &logs)
    cdef double total = sum_of(logs)
    for i in range(self.layout.n_pooled):
        logs = LogSum(0, 1)
        for a in range(k):
            add_log(&logs, self.inverse_root[(a * k + a) * n + i])
        total += (self.layout.batches[i].count - 1) * sum_of(logs)
    return -2 * total


cdef inline void apply_pairs(const double* matrices, Py_ssize_t n_slots, bint transposed, const double* x,
                             Py_ssize_t stride, Py_ssize_t n, unshared first, unshared second) noexcept nogil:
    cdef Py_ssize_t above = (1 + transposed) * n_slots, below = (2 - transposed) * n_slots, i
    for i in range(n):
        first[i] = matrices[i] * x[i] + matrices[above + i] * x[stride + i]
        second[i] = matrices[below + i] * x[i] + matrices[3 * n_slots + i] * x[stride + i]


cdef inline void apply(const double* matrices, Py_ssize_t n_slots, bint transposed, bint shared, Py_ssize_t k,
                       const double* x, Py_ssize_t stride, Py_ssize_t n, double* out) noexcept nogil:
    """For n levels, out = that level's matrix (or one shared by all) times x. Rows of x and out are `stride` apart."""
    cdef Py_ssize_t a, c
    cdef const double* entry
    if k == 2 and not shared:
        apply_pairs(matrices, n_slots, transposed, x, stride, n, out, out + stride)
        return
    for a in range(k):
        for c in range(k):
            entry = matrices + (c * k + a if transposed else a * k + c) * n_slots
            if shared:
                combine(entry[0], x + c * stride, c == 0, out + a * stride, n)
            else:
                add_product(1, entry, x + c * stride, c == 0, out + a * stride, n)


cdef cloned_void apply_to_levels(Layout layout, const double* matrices, bint transposed, bint pooled_too,
                                 const double* x, double* out) noexcept nogil:
    cdef Py_ssize_t i, first, m = layout.n_levels
    if pooled_too:
        for i in range(layout.n_pooled):
            first = layout.batches[i].first
            apply(matrices + i, layout.n_slots, transposed, True, layout.k, x + first, m, layout.batches[i].count,
                  out + first)
    first = layout.n_pooled_levels
    if first < m:
        apply(matrices + layout.n_pooled, layout.n_slots, transposed, False, layout.k, x + first, m, m - first,
              out + first)


cdef cloned_void whiten(Absorption self, const Batch* batch, const double* coupling, bint transposed,
                        double* panel) noexcept nogil:
    """panel = (E B)', or (E' B)', for an unpooled batch and a B shaped like its coupling."""
    cdef Py_ssize_t k = self.layout.k, n = batch.count, n_slots = self.layout.n_slots, i, member, place
    cdef double[4] own = [0, 0, 0, 0]
    cdef double first, second
    cdef const double* matrices = self.whitener + batch.slot
    if k * n == 1:
        combine(matrices[0], coupling, True, panel, batch.n_rows)
    elif n < FEW and k <= 2:
        for member in range(n):
            for i in range(k * k):
                own[i] = matrices[i * n_slots + member]
            if transposed:
                own[1], own[2] = own[2], own[1]
            for i in range(batch.n_rows):
                place = i * k * n + member
                if k == 1:
                    panel[place] = own[0] * coupling[place]
                else:
                    first, second = coupling[place], coupling[place + n]
                    panel[place], panel[place + n] = own[0] * first + own[1] * second, own[2] * first + own[3] * second
    elif n == 1:
        for i in range(batch.n_rows):
            apply(matrices, n_slots, transposed, True, k, coupling + k * i, 1, 1, panel + k * i)
    else:
        for i in range(batch.n_rows):
            apply(matrices, n_slots, transposed, False, k, coupling + i * k * n, n, n, panel + i * k * n)


cdef cloned_void pooled_update(Absorption self, Py_ssize_t index) noexcept nogil:
    """panel = the sum of B' E' E B over a pooled batch, from its moments."""
    cdef Batch* batch = self.layout.batches + index
    cdef Py_ssize_t k = self.layout.k, n = self.layout.n_slots, size = batch.n_rows * batch.n_rows, a, b, c, pair = 0
    cdef const double* moments = self.coefficients.moments + batch.moments
    cdef double* weights = self.pooled_weights + index * k * k
    for a in range(k):
        for b in range(a + 1):
            weights[pair] = 0
            for c in range(k):
                weights[pair] += self.whitener[(c * k + a) * n + index] * self.whitener[(c * k + b) * n + index]
            combine(weights[pair], moments + pair * size, pair == 0, self.room.panel, size)
            pair += 1


cdef cloned_void pool_right_side(Absorption self, Py_ssize_t index) noexcept nogil:
    """For each a >= b, the right side's products with the coupling, and last with itself."""
    cdef Batch* batch = self.layout.batches + index
    cdef Py_ssize_t k = self.layout.k, m = self.layout.n_levels, n = batch.count, r = batch.n_rows, a, b, i
    cdef const double* side = self.right_side + batch.first
    cdef const double* coupling = self.coefficients.couplings + batch.coupling
    cdef double* out = self.side_moments[index]
    for a in range(k):
        for b in range(a + 1):
            for i in range(r):
                out[i] = dot(coupling + (i * k + a) * n, side + b * m, n)
                if a != b:
                    out[i] += dot(coupling + (i * k + b) * n, side + a * m, n)
            out[r] = (1 + (a != b)) * dot(side + a * m, side + b * m, n)
            out += r + 1


cdef cloned_double reduce_pooled(Absorption self, double* reduced) noexcept nogil:
    """Subtract the pooled batches' B' E' E b, and return |E b|^2 over all levels."""
    cdef Py_ssize_t k = self.layout.k, m = self.layout.n_levels, first = self.layout.n_pooled_levels, index, a, i
    cdef double total = 0, weight
    cdef const double* moments
    cdef Batch* batch
    for index in range(self.layout.n_pooled):
        batch, moments = self.layout.batches + index, self.side_moments[index]
        for a in range(k * (k + 1) // 2):
            weight = self.pooled_weights[index * k * k + a]
            for i in range(batch.n_rows):
                reduced[batch.rows[i]] -= weight * moments[i]
            total += weight * moments[batch.n_rows]
            moments += batch.n_rows + 1
    for a in range(k):
        total += dot(self.first_vector + a * m + first, self.first_vector + a * m + first, m - first)
    return total


cdef cloned_void subtract_projected(Absorption self, Py_ssize_t first_batch, double* reduced) noexcept nogil:
    """Subtract B' times the second vector."""
    cdef Py_ssize_t k = self.layout.k, m = self.layout.n_levels, index, a, i, n, member
    cdef double weight, other
    cdef const double* coupling
    cdef const double* side
    cdef Batch* batch
    for index in range(first_batch, self.layout.n_batches):
        batch, n = self.layout.batches + index, self.layout.batches[index].count
        if k == 2 and n < FEW:  # an intercept and a slope share each scattered write
            for member in range(n):
                side = self.second_vector + batch.first + member
                coupling, weight, other = self.coefficients.couplings + batch.coupling + member, side[0], side[m]
                for i in range(batch.n_rows):
                    reduced[batch.rows[i]] -= coupling[2 * i * n] * weight + coupling[(2 * i + 1) * n] * other
            continue
        for a in range(k):
            side = self.second_vector + a * m + batch.first
            coupling = self.coefficients.couplings + batch.coupling + a * n
            if n < FEW:
                for member in range(n):
                    weight = side[member]
                    for i in range(batch.n_rows):
                        reduced[batch.rows[i]] -= coupling[i * k * n + member] * weight
            else:
                for i in range(batch.n_rows):
                    reduced[batch.rows[i]] -= dot(coupling + i * k * n, side, n)


cdef inline double gathered_dot(const double* x, Py_ssize_t stride, const double* y, const int* places,
                                Py_ssize_t n) noexcept nogil:
    cdef double even = x[(n - 1) * stride] * y[places[n - 1]] if n & 1 else 0, odd = 0
    cdef Py_ssize_t i
    for i in range(n >> 1):
        even += x[2 * i * stride] * y[places[2 * i]]
        odd += x[(2 * i + 1) * stride] * y[places[2 * i + 1]]
    return even + odd


cdef cloned_void subtract_coupled(Layout layout, const double* couplings, const double* solution,
                                  double* side) noexcept nogil:
    cdef Py_ssize_t k = layout.k, index, a, i, n, member
    cdef double first, second
    cdef const double* coupling
    cdef double* out
    cdef Batch* batch
    for index in range(layout.n_batches):
        batch, n = layout.batches + index, layout.batches[index].count
        if k == 2 and n < FEW:  # likewise each gathered read
            for member in range(n):
                coupling, first, second = couplings + batch.coupling + member, 0, 0
                for i in range(batch.n_rows):
                    first += coupling[2 * i * n] * solution[batch.rows[i]]
                    second += coupling[(2 * i + 1) * n] * solution[batch.rows[i]]
                side[batch.first + member] -= first
                side[layout.n_levels + batch.first + member] -= second
            continue
        for a in range(k):
            out, coupling = side + a * layout.n_levels + batch.first, couplings + batch.coupling + a * n
            if n < FEW:
                for member in range(n):
                    out[member] -= gathered_dot(coupling + member, k * n, solution, batch.rows, batch.n_rows)
            else:
                for i in range(batch.n_rows):
                    axpy(-solution[batch.rows[i]], coupling + i * k * n, out, n)


cdef void gather(Layout layout, const double* vector, double* out) noexcept nogil:
    cdef Py_ssize_t k = layout.k, m = layout.n_levels, a, i
    cdef const int* level_at = layout.level_at
    for a in range(k):
        for i in range(m):
            out[a * m + i] = vector[level_at[i] * k + a]


cdef void scatter(Layout layout, const double* vector, double* out) noexcept nogil:
    cdef Py_ssize_t k = layout.k, m = layout.n_levels, a, i
    cdef const int* level_at = layout.level_at
    for a in range(k):
        for i in range(m):
            out[level_at[i] * k + a] = vector[a * m + i]


cdef inline void inverse_blocks(Absorption self, const Batch* batch, Py_ssize_t k, const Room* room,
                                double* blocks) noexcept nogil:
    """inv(L)' (I + panel' product) inv(L) for each level of a batch."""
    cdef Py_ssize_t n = batch.count, member, a, b, i
    cdef double* middle = room.scratch
    cdef double* inverse = room.scratch + k * k
    cdef double* half = room.scratch + 2 * k * k
    cdef double total
    for member in range(n):
        for a in range(k):
            for b in range(k):
                inverse[a * k + b] = self.inverse_root[(a * k + b) * self.layout.n_slots + batch.slot + member]
            for b in range(a + 1):
                total = a == b
                for i in range(batch.n_rows):
                    total += room.panel[(i * k + a) * n + member] * room.product[(i * k + b) * n + member]
                middle[a * k + b] = middle[b * k + a] = total
        dense.multiply(middle, False, inverse, False, k, half)
        dense.multiply(inverse, True, half, False, k, blocks + self.layout.level_at[batch.first + member] * k * k)


cdef void invert_batch(Absorption self, const Batch* batch, const Room* room, const Pass* job) noexcept nogil:
    cdef Py_ssize_t k = self.layout.k, e, source
    whiten(self, batch, self.coefficients.couplings + batch.coupling, False, room.panel)
    (<Cholesky>job.reduced).multiply(batch.stencil, room.panel, batch.n_rows, k * batch.count, room.product)
    if k == 1:
        inverse_blocks(self, batch, 1, room, job.blocks)
    elif k == 2:
        inverse_blocks(self, batch, 2, room, job.blocks)
    else:
        inverse_blocks(self, batch, k, room, job.blocks)
    if job.on_pattern != NULL:
        whiten(self, batch, room.product, True, room.panel)
        for e in range(batch.n_rows * k * batch.count):
            source = self.layout.coupling_sources[batch.coupling + e]
            if source >= 0:
                job.on_pattern[source] = -room.panel[e]


cdef inline bint is_narrow(Layout layout, Py_ssize_t index) noexcept nogil:
    cdef const Batch* batch = layout.batches + index
    return index >= layout.n_pooled and not suits_blas(batch.n_rows, layout.k * batch.count)


cdef void absorb_in_band(Absorption self, Cholesky reduced, Py_ssize_t band) noexcept nogil:
    cdef double* panel = self.rooms[band].panel
    cdef Py_ssize_t index, i, low, high
    cdef const Batch* batch
    for index in range(self.layout.n_batches):
        batch, low, high = self.layout.batches + index, 0, 0
        if reduced.cancelled[0] or not is_narrow(self.layout, index):
            continue
        for i in range(batch.n_rows):
            low += batch.rows[i] < self.band_starts[band]
            high += batch.rows[i] < self.band_starts[band + 1]
        if low < high:
            whiten(self, batch, self.coefficients.couplings + batch.coupling, False, panel)
            reduced.subtract_rows(batch.stencil, panel, batch.n_rows, self.layout.k * batch.count, low, high)


cdef void absorb_band(void* job, Py_ssize_t band) noexcept nogil:
    absorb_in_band(<Absorption>(<Pass*>job).absorption, <Cholesky>(<Pass*>job).reduced, band)


cdef void invert_in_share(Absorption self, const Pass* job, Py_ssize_t share) noexcept nogil:
    cdef Py_ssize_t index
    for index in range(self.share_starts[share], self.share_starts[share + 1]):
        if is_narrow(self.layout, index) and not (<Cholesky>job.reduced).cancelled[0]:
            invert_batch(self, self.layout.batches + index, self.rooms + share, job)


cdef void invert_share(void* job, Py_ssize_t share) noexcept nogil:
    invert_in_share(<Absorption>(<Pass*>job).absorption, <Pass*>job, share)


cdef Room make_room(Arena arena, Py_ssize_t panel, Py_ssize_t scratch) except *:
    return Room(arena.doubles(panel), arena.doubles(panel), arena.doubles(scratch))


cdef int share_out(Absorption self) except -1:
    """Cut the narrow batches' work into equal bands, and into equal shares."""
    cdef Layout layout = self.layout
    cdef Arena scratch = Arena()
    cdef Py_ssize_t size = layout.pattern.size, n = layout.n_batches, largest = 0, index, i, w
    cdef Py_ssize_t* by_row = scratch.offsets(size + 1)  # the work before each one, as in the next
    cdef Py_ssize_t* by_batch = scratch.offsets(n + 1)
    cdef const Batch* batch
    for index in range(n):
        batch, by_batch[index + 1] = layout.batches + index, by_batch[index]
        if is_narrow(layout, index):
            w = layout.k * batch.count
            by_batch[index + 1] += <Py_ssize_t>update_cost(batch.n_rows, w)
            largest = max(largest, batch.n_rows * w)
            for i in range(batch.n_rows):
                by_row[batch.rows[i] + 1] += i + 4
    for i in range(size):
        by_row[i + 1] += by_row[i]
    self.n_bands, self.n_shares = count_parts(by_batch[n], BAND_COST * n), count_parts(by_batch[n], 0)
    for i in range(self.n_bands + 1):
        self.band_starts[i] = first_of_part(by_row, size, i, self.n_bands)
    for i in range(self.n_shares + 1):
        self.share_starts[i] = first_of_part(by_batch, n, i, self.n_shares)
    for i in range(self.n_shares):
        self.rooms[i] = make_room(self.arena, largest + 8, 3 * layout.k * layout.k + 8)  # a cache line apart
    return 0


cdef class Absorption:
    """One thread's working state for a Layout's absorbed factor. Vectors passed in cover that factor alone."""

    def __init__(self, Coefficients coefficients not None):
        cdef Layout layout = coefficients.layout
        cdef Py_ssize_t k = layout.k, i
        self.arena, self.layout, self.coefficients = Arena(), layout, coefficients
        self.prior = coefficients.prior
        self.inverse_root = self.arena.doubles(k * k * layout.n_slots)
        self.whitener = self.arena.doubles(k * k * layout.n_slots)
        self.pooled_weights = self.arena.doubles(k * k * layout.n_pooled)
        self.right_side = self.arena.doubles(k * layout.n_levels)
        self.first_vector = self.arena.doubles(k * layout.n_levels)
        self.second_vector = self.arena.doubles(k * layout.n_levels)
        self.room = make_room(self.arena, layout.largest_panel, 2 * k * k * CHUNK)
        if layout.cost > BRIEF:
            share_out(self)
        self.side_moments = <double**>self.arena.zeros(layout.n_pooled * sizeof(double*))
        for i in range(layout.n_pooled):
            self.side_moments[i] = self.arena.doubles((layout.batches[i].n_rows + 1) * k * (k + 1) // 2)

    cdef void load(self, const double* right_side) noexcept nogil:
        cdef Py_ssize_t i
        gather(self.layout, right_side, self.right_side)
        for i in range(self.layout.n_pooled):
            pool_right_side(self, i)

    cdef double factor(self, const double* root, Cholesky reduced) noexcept nogil:
        """Absorb every level into the reduced matrix, and return their share of the log-determinant."""
        cdef double log_determinant = factor_slots(self, root)
        cdef Py_ssize_t i
        cdef Batch* batch
        cdef Pass job = Pass(<void*>self, <void*>reduced, NULL, NULL)
        cdef double* panel = self.room.panel
        for i in range(self.layout.n_batches):
            batch = self.layout.batches + i
            if reduced.cancelled[0]:
                break
            if i < self.layout.n_pooled:
                pooled_update(self, i)
                reduced.subtract_square(batch.stencil, panel, batch.n_rows)
            elif self.n_bands < 2 or not is_narrow(self.layout, i):
                whiten(self, batch, self.coefficients.couplings + batch.coupling, False, panel)
                reduced.subtract_outer(batch.stencil, panel, batch.n_rows, self.layout.k * batch.count)
        if self.n_bands > 1:
            run_parts(absorb_band, &job, self.n_bands)
        return log_determinant

    cdef double forward(self, double* reduced_side) noexcept nogil:
        """Subtract B' E' E b from the reduced right side, and return |E b|^2."""
        apply_to_levels(self.layout, self.whitener, False, False, self.right_side, self.first_vector)
        apply_to_levels(self.layout, self.whitener, True, False, self.first_vector, self.second_vector)
        subtract_projected(self, self.layout.n_pooled, reduced_side)
        return reduce_pooled(self, reduced_side)

    cdef void whiten_side(self, const double* side, const double* prior_side, double* reduced_side,
                          double* out) noexcept nogil:
        """Like `forward` for another side, and keeps t = E side + inv(L) prior_side, which is ordered as noise is."""
        gather(self.layout, side, self.first_vector)
        apply_to_levels(self.layout, self.whitener, False, True, self.first_vector, out)
        if prior_side != NULL:
            gather(self.layout, prior_side, self.first_vector)
            apply_to_levels(self.layout, self.inverse_root, False, True, self.first_vector, self.second_vector)
            axpy(1, self.second_vector, out, self.layout.k * self.layout.n_levels)
        apply_to_levels(self.layout, self.whitener, True, True, out, self.second_vector)
        subtract_projected(self, 0, reduced_side)

    cdef void backward(self, const double* reduced_solution, const double* noise, double* u, double* v) noexcept nogil:
        """With t = E (b - B x) + noise: u = E' t and v = inv(L)' t. Noise and v may be NULL."""
        cdef Py_ssize_t size = self.layout.k * self.layout.n_levels
        memcpy(self.first_vector, self.right_side, size * sizeof(double))
        subtract_coupled(self.layout, self.coefficients.couplings, reduced_solution, self.first_vector)
        apply_to_levels(self.layout, self.whitener, False, True, self.first_vector, self.second_vector)
        if noise != NULL:
            axpy(1, noise, self.second_vector, size)
        apply_to_levels(self.layout, self.whitener, True, True, self.second_vector, self.first_vector)
        scatter(self.layout, self.first_vector, u)
        if v != NULL:
            apply_to_levels(self.layout, self.inverse_root, True, True, self.second_vector, self.first_vector)
            scatter(self.layout, self.first_vector, v)

    cdef void invert(self, Cholesky inverse, double* blocks, double* on_pattern) noexcept nogil:
        """Each level's block of inv(C) and, unless NULL, its coupling in the inverse. The layout must not be pooled."""
        cdef Pass job = Pass(<void*>self, <void*>inverse, blocks, on_pattern)
        cdef Py_ssize_t i
        for i in range(self.layout.n_batches):
            if not (inverse.cancelled[0] or (self.n_shares and is_narrow(self.layout, i))):
                invert_batch(self, self.layout.batches + i, &self.room, &job)
        run_parts(invert_share, &job, self.n_shares)
