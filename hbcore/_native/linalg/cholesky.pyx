"""The one sparse Cholesky factorisation: supernodal (Ng and Peyton, 1993), in place, with its selected inverse."""

from libc.math cimport sqrt
from libc.string cimport memset

from hbcore._native.base.simd cimport axpy, cloned_void, dot
from hbcore._native.base.threads cimport count_parts, run_parts
from hbcore._native.linalg cimport dense, wide
from hbcore._native.linalg.padded cimport LANES, lanes, sum_lanes
from hbcore._native.linalg.pattern cimport Supernode, suits_blas
from hbcore._native.linalg.wide cimport triangle_boundary

cdef enum:
    NARROW = 4  # a supernode up to this wide, as most of a pedigree's are, has loops of fixed length
    MOST_ADJACENT = 256


cdef enum Action:
    SUBTRACT_OUTER   # stored -= source source'
    SUBTRACT_SQUARE  # stored -= source
    COPY_SQUARE      # out = stored
    MULTIPLY         # out += stored source


cdef inline double short_dot(const double* x, const double* y, Py_ssize_t n) noexcept nogil:
    cdef double total = x[0] * y[0] if n else 0
    cdef Py_ssize_t i
    for i in range(1, n):
        total += x[i] * y[i]
    return total


cdef inline void visit_row(Action action, double* stored, const int* places, Py_ssize_t start, Py_ssize_t stop,
                           Py_ssize_t i, const double* source, Py_ssize_t w, double* out) noexcept nogil:
    """Entries start .. stop of row i of the square, which are stored[places[j]]. A row of source or out has w items."""
    cdef Py_ssize_t j
    cdef const double* own = source + i * w
    cdef double a, b, z, first = 0, second = 0
    if action == SUBTRACT_SQUARE:
        for j in range(start, stop):
            stored[places[j]] -= own[j]
    elif action == COPY_SQUARE:
        for j in range(start, stop):
            out[i * w + j] = stored[places[j]]
    elif w > 2 and action == SUBTRACT_OUTER:
        for j in range(start, stop):
            stored[places[j]] -= short_dot(own, source + j * w, w) if w <= NARROW else dot(own, source + j * w, w)
    elif w > 2:
        for j in range(start, stop):
            axpy(stored[places[j]], source + j * w, out + i * w, w)
            if j < i:
                axpy(stored[places[j]], own, out + j * w, w)
    elif action == SUBTRACT_OUTER:
        a, b = own[0], own[w - 1]
        for j in range(start, stop):
            stored[places[j]] -= a * source[j] if w == 1 else a * source[2 * j] + b * source[2 * j + 1]
    else:
        a, b = own[0], own[w - 1]
        if stop > i:
            stop = i
            first, second = stored[places[i]] * a, stored[places[i]] * b
        for j in range(start, stop):
            z = stored[places[j]]
            first += z * source[j * w]
            out[j * w] += z * a
            if w == 2:
                second += z * source[2 * j + 1]
                out[2 * j + 1] += z * b
        out[i * w] += first
        if w == 2:
            out[2 * i + 1] += second


cdef inline void visit_column(Action action, double* stored, Py_ssize_t width, const int* places, Py_ssize_t j,
                              Py_ssize_t r, const double* source, Py_ssize_t w, double* out) noexcept nogil:
    """The same for column j, from the diagonal down: one long loop, where rows would make many short ones."""
    cdef double[NARROW] own, sums
    cdef Py_ssize_t i, c
    cdef double z
    for c in range(w):
        own[c] = source[j * w + c]
        sums[c] = stored[places[j] * width] * own[c]
    if action == SUBTRACT_OUTER:
        for i in range(j, r):
            stored[places[i] * width] -= short_dot(own, source + i * w, w)
        return
    for i in range(j + 1, r):
        z = stored[places[i] * width]
        axpy(z, source + i * w, sums, w)
        axpy(z, own, out + i * w, w)
    axpy(1, sums, out + j * w, w)


cdef inline void visit_adjacent(Action action, double* stored, Py_ssize_t width, Py_ssize_t n, const double* source,
                                Py_ssize_t w, double* out) noexcept nogil:
    """The same for a triangle of n adjacent rows and columns, as the fixed effects are, a vector at a time."""
    cdef double[NARROW][MOST_ADJACENT] columns, sums
    cdef Py_ssize_t i, j, c, whole
    cdef lanes part, total
    cdef double* row
    for i in range(n):
        for c in range(w):
            columns[c][i], sums[c][i] = source[i * w + c], 0
    for i in range(n):
        row, whole = stored + i * width, (i + (action == SUBTRACT_OUTER)) // LANES
        if action == SUBTRACT_OUTER:
            for j in range(whole):
                part = (<lanes*>row)[j]
                for c in range(w):
                    part = part - source[i * w + c] * (<lanes*>columns[c])[j]
                (<lanes*>row)[j] = part
            for j in range(LANES - 1):
                if whole * LANES + j <= i:
                    row[whole * LANES + j] -= short_dot(source + i * w, source + (whole * LANES + j) * w, w)
            continue
        for c in range(w):
            if whole:
                total = (<lanes*>row)[0] * (<lanes*>columns[c])[0]
                for j in range(1, whole):
                    total = total + (<lanes*>row)[j] * (<lanes*>columns[c])[j]
                for j in range(whole):
                    (<lanes*>sums[c])[j] = (<lanes*>sums[c])[j] + source[i * w + c] * (<lanes*>row)[j]
                out[i * w + c] += sum_lanes(&total)
            out[i * w + c] += row[i] * source[i * w + c]
        for j in range(LANES - 1):
            if whole * LANES + j < i:
                axpy(row[whole * LANES + j], source + (whole * LANES + j) * w, out + i * w, w)
                axpy(row[whole * LANES + j], source + i * w, out + (whole * LANES + j) * w, w)
    if action == MULTIPLY:
        for i in range(n):
            for c in range(w):
                out[i * w + c] += sums[c][i]


cdef inline void visit(Action action, double* values, const Supernode* supernodes, const int* stencil, Py_ssize_t r,
                       const double* source, Py_ssize_t w, double* out) noexcept nogil:
    """Act on the lower triangle of an r x r submatrix of the factor. Its stencil lists where the entries are kept."""
    cdef Py_ssize_t start = 0, stop, i, width
    cdef const int* places
    cdef double* target
    cdef bint narrow = w in (1, 2, 4)
    while start < r:
        target, width = values + supernodes[stencil[0]].offset, supernodes[stencil[0]].width
        stop, places = stencil[1], stencil + 2 - start
        if narrow and stop == r and 8 <= r - start <= MOST_ADJACENT and places[r - 1] - places[start] == r - 1 - start:
            visit_adjacent(action, target + places[start] * (width + 1), width, r - start, source + start * w, w,
                           out + start * w if action == MULTIPLY else NULL)
            return
        if narrow and stop - start <= 6:
            for i in range(start, stop):
                visit_column(action, target + places[i], width, places, i, r, source, w, out)
        else:
            for i in range(start, r):
                visit_row(action, target + places[i] * width, places, start, min(stop, i + 1), i, source, w, out)
        stencil, start = places + r, stop


cdef inline void visit_band(Action action, double* values, const Supernode* supernodes, const int* stencil,
                            Py_ssize_t r, Py_ssize_t low, Py_ssize_t high, const double* source, Py_ssize_t w,
                            double* out) noexcept nogil:
    """The same for its rows low .. high."""
    cdef Py_ssize_t start = 0, stop, i, width
    cdef const int* places
    cdef double* target
    while start < high:
        target, width = values + supernodes[stencil[0]].offset, supernodes[stencil[0]].width
        stop, places = stencil[1], stencil + 2 - start
        for i in range(max(start, low), high):
            visit_row(action, target + places[i] * width, places, start, min(stop, i + 1), i, source, w, out)
        stencil, start = places + r, stop


cdef struct Square:
    Action action
    double* values
    const Supernode* supernodes
    const int* stencil
    Py_ssize_t r, n_bands
    double* items


cdef inline void visit_rows_of_square(const Square* s, Py_ssize_t low, Py_ssize_t high) noexcept nogil:
    if s.action == COPY_SQUARE:
        visit_band(COPY_SQUARE, s.values, s.supernodes, s.stencil, s.r, low, high, s.items, s.r, s.items)
    else:
        visit_band(SUBTRACT_SQUARE, s.values, s.supernodes, s.stencil, s.r, low, high, s.items, s.r, NULL)


cdef void visit_band_of_square(void* job, Py_ssize_t band) noexcept nogil:
    cdef const Square* s = <Square*>job
    visit_rows_of_square(s, triangle_boundary(s.r, band, s.n_bands), triangle_boundary(s.r, band + 1, s.n_bands))


cdef inline void visit_square(Action action, Cholesky self, const int* stencil, Py_ssize_t r,
                              double* items) noexcept nogil:
    cdef Square square = Square(action, self.values, self.pattern.supernodes, stencil, r, count_parts(4 * r * r, 0),
                                items)
    if square.n_bands == 1:
        visit_rows_of_square(&square, 0, r)
    else:
        run_parts(visit_band_of_square, &square, square.n_bands)


cdef cloned_void walk(Action action, double* values, const Supernode* supernodes, const int* stencil, Py_ssize_t r,
                      const double* source, Py_ssize_t w, double* out) noexcept nogil:
    # Each call has constant arguments, for which the compiler makes a loop of its own.
    if action == SUBTRACT_OUTER and w == 1:
        visit(SUBTRACT_OUTER, values, supernodes, stencil, r, source, 1, out)
    elif action == SUBTRACT_OUTER and w == 2:
        visit(SUBTRACT_OUTER, values, supernodes, stencil, r, source, 2, out)
    elif action == SUBTRACT_OUTER and w == 4:
        visit(SUBTRACT_OUTER, values, supernodes, stencil, r, source, 4, out)
    elif action == SUBTRACT_OUTER:
        visit(SUBTRACT_OUTER, values, supernodes, stencil, r, source, w, out)
    elif w == 1:
        visit(MULTIPLY, values, supernodes, stencil, r, source, 1, out)
    elif w == 2:
        visit(MULTIPLY, values, supernodes, stencil, r, source, 2, out)
    elif w == 4:
        visit(MULTIPLY, values, supernodes, stencil, r, source, 4, out)
    else:
        visit(MULTIPLY, values, supernodes, stencil, r, source, w, out)


cdef inline bint eliminate(double* values, const Supernode* supernodes, const Supernode* own,
                           Py_ssize_t w) noexcept nogil:
    """Factor a narrow supernode and update the later ones."""
    cdef double* block = values + own.offset
    cdef double* row
    cdef double[NARROW] reciprocals
    cdef Py_ssize_t i, j
    cdef double pivot
    for i in range(w):
        row = block + i * w
        for j in range(i):
            row[j] = (row[j] - short_dot(row, block + j * w, j)) * reciprocals[j]
        pivot = row[i] - short_dot(row, row, i)
        if not pivot > 0:
            return False
        row[i] = sqrt(pivot)
        reciprocals[i] = 1 / row[i]
    for i in range(w, w + own.n_rows):
        row = block + i * w
        for j in range(w):
            row[j] = (row[j] - short_dot(row, block + j * w, j)) * reciprocals[j]
    visit(SUBTRACT_OUTER, values, supernodes, own.stencil, own.n_rows, block + w * w, w, NULL)
    return True


cdef inline bint eliminate_leaf(double* values, const Supernode* supernodes, const Supernode* own) noexcept nogil:
    """One column with one entry below the diagonal, as in a tree."""
    cdef double* block = values + own.offset
    cdef const Supernode* parent = supernodes + own.stencil[0]
    if not block[0] > 0:
        return False
    block[0] = sqrt(block[0])
    block[1] /= block[0]
    values[parent.offset + own.stencil[2] * (parent.width + 1)] -= block[1] * block[1]
    return True


cdef cloned_void eliminate_narrow(double* values, const Supernode* supernodes, const Supernode* own,
                                  bint* positive) noexcept nogil:
    if own.width == 1:
        positive[0] = eliminate(values, supernodes, own, 1)
    elif own.width == 2:
        positive[0] = eliminate(values, supernodes, own, 2)
    elif own.width == 3:
        positive[0] = eliminate(values, supernodes, own, 3)
    else:
        positive[0] = eliminate(values, supernodes, own, 4)


cdef inline void forward_narrow(const Supernode* own, const double* block, Py_ssize_t w, double* x) noexcept nogil:
    cdef double[NARROW] z
    cdef Py_ssize_t i
    for i in range(w):
        z[i] = (x[own.first + i] - short_dot(block + i * w, z, i)) / block[i * w + i]
        x[own.first + i] = z[i]
    for i in range(own.n_rows):
        x[own.rows[i]] -= short_dot(block + (w + i) * w, z, w)


cdef inline void backward_narrow(const Supernode* own, const double* block, Py_ssize_t w, double* x) noexcept nogil:
    cdef double[NARROW] z
    cdef Py_ssize_t i, j
    for j in range(w):
        z[j] = x[own.first + j]
    for i in range(own.n_rows):
        for j in range(w):
            z[j] -= block[(w + i) * w + j] * x[own.rows[i]]
    for i in range(w - 1, -1, -1):
        x[own.first + i] = z[i] = z[i] / block[i * w + i]
        for j in range(i):
            z[j] -= block[i * w + j] * z[i]


cdef inline void invert_narrow(double* values, const Supernode* supernodes, const Supernode* own, Py_ssize_t w,
                               double* panel) noexcept nogil:
    """As `Cholesky.invert` does for any supernode, for w of one or two."""
    cdef double* block = values + own.offset
    cdef double* below = block + w * w
    cdef double first = 1 / block[0], last = 1 / block[w * w - 1], cross = -block[2] * first * last if w == 2 else 0
    cdef double z00 = first * first + cross * cross, z10 = cross * last, z11 = last * last
    cdef Py_ssize_t i
    for i in range(own.n_rows):
        if w == 2:
            below[2 * i], below[2 * i + 1] = below[2 * i] * first + below[2 * i + 1] * cross, below[2 * i + 1] * last
        else:
            below[i] *= first
    memset(panel, 0, own.n_rows * w * sizeof(double))
    walk(MULTIPLY, values, supernodes, own.stencil, own.n_rows, below, w, panel)
    for i in range(own.n_rows):
        z00 += below[i * w] * panel[i * w]
        below[i * w] = -panel[i * w]
        if w == 2:
            z10, z11 = z10 + below[2 * i + 1] * panel[2 * i], z11 + below[2 * i + 1] * panel[2 * i + 1]
            below[2 * i + 1] = -panel[2 * i + 1]
    block[0] = z00
    if w == 2:
        block[2], block[3] = z10, z11


cdef cloned_void substitute(const double* block, Py_ssize_t w, Py_ssize_t n, const int* is_zero,
                            double* row) noexcept nogil:
    """Forward substitution through the first n rows of a triangle, leaving out those with a zero pivot."""
    cdef Py_ssize_t j
    for j in range(n):
        row[j] = 0 if is_zero[j] else (row[j] - dot(row, block + j * w, j)) / block[j * w + j]


cdef bint NEVER = False


cdef class Cholesky:
    """Values on a Pattern: first a matrix C, after `factor` its factor L, after `invert` those entries of C's inverse.

    `largest_update` is the largest r * r of the outside panels that suit BLAS.
    """

    def __init__(self, Pattern pattern not None, Py_ssize_t largest_update=0):
        self.arena, self.pattern = Arena(), pattern
        self.values = self.arena.doubles(pattern.n_values)
        self.panel = self.arena.doubles(pattern.largest_panel)
        self.update = self.arena.doubles(max(largest_update, pattern.largest_update))
        self.cancelled = &NEVER

    cdef void clear(self) noexcept nogil:
        cdef Py_ssize_t s, i, w
        cdef double* block
        if self.pattern.widest < 200:
            memset(self.values, 0, self.pattern.n_values * sizeof(double))
            return
        for s in range(self.pattern.n_supernodes):  # leave the pages above a wide diagonal untouched
            block, w = self.values + self.pattern.supernodes[s].offset, self.pattern.supernodes[s].width
            for i in range(w):
                memset(block + i * w, 0, (i + 1) * sizeof(double))
            memset(block + w * w, 0, w * self.pattern.supernodes[s].n_rows * sizeof(double))

    cdef void subtract_outer(self, const int* stencil, const double* panel, Py_ssize_t r, Py_ssize_t w) noexcept nogil:
        """Subtract P P' from the stencil's square, for an r x w panel P."""
        if suits_blas(r, w):
            wide.outer_product(panel, r, w, self.update)
            self.subtract_square(stencil, self.update, r)
        else:
            walk(SUBTRACT_OUTER, self.values, self.pattern.supernodes, stencil, r, panel, w, NULL)

    cdef void subtract_rows(self, const int* stencil, const double* panel, Py_ssize_t r, Py_ssize_t w, Py_ssize_t low,
                            Py_ssize_t high) noexcept nogil:
        """The same for the square's rows low .. high, without BLAS. Threads may take different rows of the factor."""
        if w == 1:
            visit_band(SUBTRACT_OUTER, self.values, self.pattern.supernodes, stencil, r, low, high, panel, 1, NULL)
        else:
            visit_band(SUBTRACT_OUTER, self.values, self.pattern.supernodes, stencil, r, low, high, panel, w, NULL)

    cdef void subtract_square(self, const int* stencil, const double* square, Py_ssize_t r) noexcept nogil:
        visit_square(SUBTRACT_SQUARE, self, stencil, r, <double*>square)

    cdef void multiply(self, const int* stencil, const double* panel, Py_ssize_t r, Py_ssize_t w,
                       double* out) noexcept nogil:
        """out = the stencil's square times an r x w panel."""
        if suits_blas(r, w):
            visit_square(COPY_SQUARE, self, stencil, r, self.update)
            wide.symmetric_product(self.update, panel, r, w, out)
        else:
            memset(out, 0, r * w * sizeof(double))
            walk(MULTIPLY, self.values, self.pattern.supernodes, stencil, r, panel, w, out)

    cdef bint factor(self) noexcept nogil:
        """False if the matrix is not positive definite, or the work was cancelled."""
        cdef LogSum logs = LogSum(0, 1)
        cdef Py_ssize_t s, j, w, r
        cdef bint positive = True
        cdef double* block
        for s in range(self.pattern.n_supernodes):
            block = self.values + self.pattern.supernodes[s].offset
            w, r = self.pattern.supernodes[s].width, self.pattern.supernodes[s].n_rows
            if w == 1 and r == 1:
                positive = eliminate_leaf(self.values, self.pattern.supernodes, self.pattern.supernodes + s)
            elif w <= NARROW and not suits_blas(r, w):
                eliminate_narrow(self.values, self.pattern.supernodes, self.pattern.supernodes + s, &positive)
            else:
                positive = wide.cholesky(block, w, self.cancelled)
                if positive and r:
                    wide.solve_lower(block, w, block + w * w, r)
                    self.subtract_outer(self.pattern.supernodes[s].stencil, block + w * w, r, w)
            if self.cancelled[0] or not positive:
                return False
            for j in range(w):
                add_log(&logs, block[j * w + j])
        self.log_determinant = 2 * sum_of(logs)
        return True

    cdef void factor_semidefinite(self, const double* negligible, int* is_zero) noexcept nogil:
        """A column whose pivot is negligible is a combination of earlier ones. It is marked, and set to a unit vector.

        Its row of L stays, so that the solution of L' x = that unit vector is in the null space.
        """
        cdef Py_ssize_t s, i, w, r, first
        cdef double* block
        cdef double* row
        cdef double pivot
        for s in range(self.pattern.n_supernodes):
            block, first = self.values + self.pattern.supernodes[s].offset, self.pattern.supernodes[s].first
            w, r = self.pattern.supernodes[s].width, self.pattern.supernodes[s].n_rows
            for i in range(w + r):
                if self.cancelled[0]:
                    return
                row = block + i * w
                substitute(block, w, min(i, w), is_zero + first, row)
                if i < w:
                    pivot = row[i] - dot(row, row, i)
                    is_zero[first + i] = not pivot > negligible[first + i]
                    row[i] = 1 if is_zero[first + i] else sqrt(pivot)
            self.subtract_outer(self.pattern.supernodes[s].stencil, block + w * w, r, w)

    cdef void forward(self, double* x) noexcept nogil:
        """Overwrite x with the solution of L z = x."""
        cdef Py_ssize_t s, i, w
        cdef Supernode* supernode
        cdef double* block
        for s in range(self.pattern.n_supernodes):
            supernode = self.pattern.supernodes + s
            block, w = self.values + supernode.offset, supernode.width
            if w == 1:
                forward_narrow(supernode, block, 1, x)
            elif w == 2:
                forward_narrow(supernode, block, 2, x)
            elif w == 3:
                forward_narrow(supernode, block, 3, x)
            elif w == 4:
                forward_narrow(supernode, block, 4, x)
            else:
                dense.solve_lower(block, w, x + supernode.first, 1)
                for i in range(supernode.n_rows):
                    x[supernode.rows[i]] -= dot(block + (w + i) * w, x + supernode.first, w)

    cdef void backward(self, double* x) noexcept nogil:
        """Overwrite x with the solution of L' z = x."""
        cdef Py_ssize_t s, i, w
        cdef Supernode* supernode
        cdef double* block
        for s in range(self.pattern.n_supernodes - 1, -1, -1):
            supernode = self.pattern.supernodes + s
            block, w = self.values + supernode.offset, supernode.width
            if w == 1:
                backward_narrow(supernode, block, 1, x)
            elif w == 2:
                backward_narrow(supernode, block, 2, x)
            elif w == 3:
                backward_narrow(supernode, block, 3, x)
            elif w == 4:
                backward_narrow(supernode, block, 4, x)
            else:
                for i in range(supernode.n_rows):
                    axpy(-x[supernode.rows[i]], block + (w + i) * w, x + supernode.first, w)
                dense.solve_upper(block, w, x + supernode.first, 1)

    cdef void invert(self, bint with_border) noexcept nogil:
        """Takahashi's (1973) recurrence, last supernode first. Without the border, inverts C's leading block alone.

        With W = L_rs inv(L_ss): Z_rs = -Z_rr W and Z_ss = inv(L_ss L_ss') + W' Z_rr W.
        """
        cdef Py_ssize_t s, i, w, r
        cdef double* block
        for s in range(self.pattern.n_supernodes - 1, -1, -1):
            if self.cancelled[0]:
                return
            block = self.values + self.pattern.supernodes[s].offset
            w, r = self.pattern.supernodes[s].width, self.pattern.supernodes[s].n_rows
            if self.pattern.border and not with_border and s == self.pattern.n_supernodes - 1:
                memset(block, 0, w * w * sizeof(double))
                continue
            if w <= 2:
                invert_narrow(self.values, self.pattern.supernodes, self.pattern.supernodes + s, w, self.panel)
                continue
            wide.solve_upper(block, w, block + w * w, r)
            wide.invert_from_cholesky(block, w, self.cancelled)
            self.multiply(self.pattern.supernodes[s].stencil, block + w * w, r, w, self.panel)
            wide.add_inner_product(block + w * w, self.panel, r, w, block)
            for i in range(r * w):
                block[w * w + i] = -self.panel[i]
