from hbcore._native.base.arena cimport Arena
from hbcore._native.linalg.ordering cimport Lists


cdef struct Supernode:
    # Columns first .. first + width, stored row-major: the square on the diagonal, then the rows below it.
    int first, width, n_rows
    int* rows
    int* stencil
    Py_ssize_t offset


cdef class Pattern:
    cdef Arena arena
    cdef readonly Py_ssize_t size       # columns, the border's included
    cdef readonly Py_ssize_t border
    cdef readonly Py_ssize_t n_values
    cdef readonly Py_ssize_t n_supernodes
    cdef readonly Py_ssize_t widest
    cdef readonly double cost           # rough nanoseconds for one factorisation
    cdef Py_ssize_t largest_panel, largest_update
    cdef Supernode* supernodes
    cdef int* column_of_node
    cdef int* supernode_of_column

    cdef int lay_out(self, tree, const int* order) except -1
    cdef Py_ssize_t locate(self, int row, int column) noexcept nogil
    cdef Py_ssize_t make_stencil(self, const int* rows, Py_ssize_t n_rows, int* stencil) noexcept nogil


cdef Pattern analyse(Lists cliques, Py_ssize_t n, const int* widths, Py_ssize_t border, double most_cost)


cdef inline bint suits_blas(Py_ssize_t n_rows, Py_ssize_t width) noexcept nogil:
    """Whether a panel's products are best formed densely and then scattered."""
    return width >= 3 and n_rows >= 8 and width * n_rows * n_rows >= 2000


cdef inline double update_cost(double n_rows, double width) noexcept nogil:
    """Rough nanoseconds to subtract a panel's outer product from the factor."""
    return 20 + 2 * width * n_rows + (0.6 + 0.035 * width) * n_rows * n_rows
