from hbcore._native.mcmc.reference cimport Reference


cdef void add_outpost(Reference reference, const double* points, Py_ssize_t count) noexcept nogil
