from hbcore._native.base.arena cimport Arena


cdef struct Lists:
    # List i is items[start[i]:start[i + 1]].
    Py_ssize_t n
    Py_ssize_t* start
    int* items


cdef Lists transpose(Lists lists, Py_ssize_t n_items, Arena arena) except *
cdef int minimum_degree(Lists cliques, Py_ssize_t n, const int* widths, int* order, double most_cost) except -1
