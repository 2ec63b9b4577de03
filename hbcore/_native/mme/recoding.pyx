"""From the effects of flat factors that have a column for every level, to the coefficients of the formula's X.

The two sets of columns have one span, so least squares gives those coefficients exactly.
"""


cdef Csr read_csr(matrix, Arena arena) except *:
    matrix.check_format(full_check=True)
    return Csr(matrix.shape[0], arena.hold_offsets(matrix.indptr, matrix.shape[0] + 1),
               arena.hold_ints(matrix.indices, matrix.nnz), arena.hold_doubles(matrix.data, matrix.nnz))


cdef inline double row_product(const Csr* matrix, Py_ssize_t i, const double* x) noexcept nogil:
    cdef double total = 0
    cdef Py_ssize_t e
    for e in range(matrix.start[i], matrix.start[i + 1]):
        total += matrix.values[e] * x[matrix.columns[e]]
    return total


cdef class Recoding:
    """beta = origin + to_user inv(N) products effects. N is the factored `system`, and then the identity.

    Immutable, so threads share it.
    """

    def __init__(self, products, SparseSystem system not None, to_user, origin, chosen):
        self.size, self.n_effects = products.shape
        if to_user.shape != (self.size, self.size) or system.size > self.size or (chosen >= self.size).any():
            raise ValueError("the parts of a recoding do not belong together")
        self.arena, self.system, self.n_chosen = Arena(), system, len(chosen)
        self.products, self.to_user = read_csr(products, self.arena), read_csr(to_user, self.arena)
        self.origin, self.chosen = self.arena.hold_doubles(origin, self.size), self.arena.hold_ints(chosen, len(chosen))

    cdef void apply(self, const double* effects, double* work, double* beta) noexcept nogil:
        """`work` is as long as beta."""
        cdef Py_ssize_t m = self.system.size, i
        for i in range(self.size):
            if i < m:
                beta[self.system.column_of[i]] = row_product(&self.products, i, effects)
            else:
                work[i] = row_product(&self.products, i, effects)
        self.system.cholesky.forward(beta)
        self.system.cholesky.backward(beta)
        for i in range(m):
            work[i] = beta[self.system.column_of[i]]
        for i in range(self.size):
            beta[i] = self.origin[i] + row_product(&self.to_user, i, work)
