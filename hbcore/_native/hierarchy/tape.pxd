from hbcore._native.base.arena cimport Arena
from hbcore._native.base.rng cimport Rng
from hbcore._native.hierarchy.vector_math cimport Operands


cdef struct Instruction:
    int code
    int shortcut         # see `run_shortcuts`; zero if there is none
    Operands operands
    Py_ssize_t k, inner  # the axes of a reduction; k is also the number of a matrix's entries
    int* rows
    int* columns
    double* values
    Py_ssize_t n_runs
    int* runs            # of a matrix's further entries: see hierarchy.matrix.Native
    void* system


cdef class Machine:
    cdef Arena arena
    cdef list systems
    cdef double* memory
    cdef double* scratch
    cdef Instruction* instructions
    cdef Py_ssize_t* starts
    cdef Py_ssize_t size
    cdef volatile bint cancelled

    cdef double* locate(self, Py_ssize_t address, Py_ssize_t size, list constants) except NULL
    cdef void run(self, Py_ssize_t program, Rng* rng) noexcept nogil
