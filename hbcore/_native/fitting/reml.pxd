from hbcore._native.fitting.mixed_objective cimport MixedObjective


cdef class Likelihood(MixedObjective):
    cdef bint restricted, known_scale
    cdef double total_squares, degrees_of_freedom
    cdef readonly double variance  # sigma^2
    cdef public double stated_variance  # or zero, to profile it out
    cdef double squares
    cdef double* right_side
