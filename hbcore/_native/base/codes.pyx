"""Integer codes for the distinct values of a column: by hashing, or by a table where they span a short range."""

import numpy as np

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcmp, memcpy, memset

ctypedef fused integer:
    int32_t
    int64_t

cdef enum:
    SIGNAL_MASK = 0xFFFF  # look for Ctrl-C every 65,536 rows


cdef struct Key:
    uint64_t hash
    const uint8_t* start
    Py_ssize_t size


cdef inline uint64_t mix(uint64_t word) noexcept nogil:
    return (word ^ (word >> 32)) * 0x9E3779B97F4A7C15ULL  # one to one


cdef inline uint64_t hash_bytes(const uint8_t* start, Py_ssize_t size) noexcept nogil:
    """One to one among keys of equal size up to eight bytes. Overlapping loads avoid a loop over the last bytes."""
    cdef uint64_t word, mixed = 0
    cdef uint32_t head, tail
    cdef Py_ssize_t j
    if size >= 8:
        for j in range(0, size - 8, 8):
            memcpy(&word, start + j, 8)
            mixed = mix(mixed ^ word)
        memcpy(&word, start + size - 8, 8)
    elif size >= 4:
        memcpy(&head, start, 4)
        memcpy(&tail, start + size - 4, 4)
        word = <uint64_t>head << 32 | tail
    else:
        word = start[0] | start[size >> 1] << 8 | start[size - 1] << 16 if size else 0
    return mix(mix(mixed ^ word) + size)


@cython.final
cdef class Numbering:
    """Numbers byte strings as they first appear, by linear probing. It points into them, so they must outlive it."""

    cdef Key* keys
    cdef int32_t* slots
    cdef int32_t count
    cdef int bits

    def __cinit__(self):
        self.resize(10)

    def __dealloc__(self):
        PyMem_Free(self.keys)

    cdef int resize(self, int bits) except -1:
        """The slots follow the keys in one block. At most a quarter are used, which keeps probing predictable."""
        cdef size_t n_slots = <size_t>1 << bits, slot
        cdef Key* keys = <Key*>PyMem_Realloc(self.keys, n_slots // 4 * sizeof(Key) + n_slots * sizeof(int32_t))
        cdef int32_t code
        if keys == NULL:
            raise MemoryError()
        self.keys, self.slots, self.bits = keys, <int32_t*>(keys + n_slots // 4), bits
        memset(self.slots, -1, n_slots * sizeof(int32_t))
        for code in range(self.count):
            if (code & SIGNAL_MASK) == 0:
                PyErr_CheckSignals()
            slot = keys[code].hash >> (64 - bits)
            while self.slots[slot] >= 0:
                slot = (slot + 1) & (n_slots - 1)
            self.slots[slot] = code
        return 0

    cdef inline int32_t code(self, const uint8_t* start, Py_ssize_t size) except -1:
        cdef uint64_t hashed = hash_bytes(start, size)
        cdef size_t slot = hashed >> (64 - self.bits), mask = (<size_t>1 << self.bits) - 1
        cdef const Key* key
        while self.slots[slot] >= 0:
            key = self.keys + self.slots[slot]
            if key.hash == hashed and key.size == size and (size <= 8 or memcmp(key.start, start, size) == 0):
                return self.slots[slot]
            slot = (slot + 1) & mask
        self.slots[slot] = self.count
        self.keys[self.count] = Key(hashed, start, size)
        self.count += 1
        if <size_t>self.count > mask // 4:
            self.resize(self.bits + 1)
        return self.count - 1


cdef new_codes(Py_ssize_t n):
    if n > INT32_MAX:
        raise ValueError(f"a table may have at most {INT32_MAX:,} rows, not {n:,}")
    return np.empty(n, np.int32)


def number_rows(const uint8_t[:, ::1] rows):
    """A code for each row of bytes, counting distinct rows as they appear, and the first row with each code."""
    cdef Py_ssize_t n = rows.shape[0], size = rows.shape[1], i
    codes_array = new_codes(n)
    cdef int32_t[::1] codes = codes_array
    cdef Numbering numbering = Numbering()
    for i in range(n):
        if (i & SIGNAL_MASK) == 0:
            PyErr_CheckSignals()
        codes[i] = numbering.code(&rows[i, 0], size)
    firsts_array = new_codes(numbering.count)
    cdef int32_t[::1] firsts = firsts_array
    for i in range(numbering.count):
        firsts[i] = (numbering.keys[i].start - &rows[0, 0]) // max(size, 1)
    return codes_array, firsts_array


# Arrow's C stream interface, whose layout is frozen: https://arrow.apache.org/docs/format/CStreamInterface.html
cdef struct ArrowSchema:
    const char* format
    const char* name
    const char* metadata
    int64_t flags, n_children
    void* children
    void* dictionary
    void (*release)(ArrowSchema*) noexcept
    void* private_data

cdef struct ArrowArray:
    int64_t length, null_count, offset, n_buffers, n_children
    const uint8_t** buffers
    void* children
    void* dictionary
    void (*release)(ArrowArray*) noexcept
    void* private_data

cdef struct ArrowArrayStream:
    int (*get_schema)(ArrowArrayStream*, ArrowSchema*) noexcept
    int (*get_next)(ArrowArrayStream*, ArrowArray*) noexcept
    void* get_last_error
    void* release
    void* private_data


@cython.final
cdef class Chunk:
    cdef ArrowArray array

    def __dealloc__(self):
        if self.array.release != NULL:
            self.array.release(&self.array)


cdef int number_chunk(Numbering numbering, const ArrowArray* array, char layout, int32_t* codes) except -1:
    cdef const uint8_t* valid = array.buffers[0] if array.null_count else NULL
    cdef const int32_t* narrow = <const int32_t*>array.buffers[1]
    cdef const int64_t* wide = <const int64_t*>array.buffers[1]
    cdef const int32_t* view
    cdef const uint8_t* start
    cdef Py_ssize_t i, size
    for i in range(array.offset, array.offset + array.length):
        if (i & SIGNAL_MASK) == 0:
            PyErr_CheckSignals()
        if valid != NULL and not valid[i >> 3] >> (i & 7) & 1:
            codes[i - array.offset] = -1
            continue
        if layout == c"u":
            start, size = array.buffers[2] + narrow[i], narrow[i + 1] - narrow[i]
        elif layout == c"U":
            start, size = array.buffers[2] + wide[i], wide[i + 1] - wide[i]
        else:  # a view is (size, 12 bytes of text), or (size, prefix, buffer, offset)
            view, size = narrow + 4 * i, narrow[4 * i]
            start = <const uint8_t*>(view + 1) if size <= 12 else array.buffers[2 + view[2]] + view[3]
        codes[i - array.offset] = numbering.code(start, size)
    return 0


def number_text(column):
    """Codes (-1 for null) and the distinct strings of a Polars or chunked Arrow column of text, read in place."""
    capsule = column.__arrow_c_stream__()
    cdef ArrowArrayStream* stream = <ArrowArrayStream*>PyCapsule_GetPointer(capsule, "arrow_array_stream")
    cdef ArrowSchema schema
    if stream.get_schema(stream, &schema):
        raise ValueError("its Arrow type cannot be read")
    cdef bytes layout = schema.format
    schema.release(&schema)
    if layout not in (b"u", b"U", b"vu"):
        raise TypeError(f"its Arrow format is {layout.decode()!r}, not text")

    cdef list chunks = []
    cdef Chunk chunk
    cdef Py_ssize_t n = 0, i
    while True:
        chunk = Chunk()
        if stream.get_next(stream, &chunk.array):
            raise ValueError("its Arrow data cannot be read")
        if chunk.array.release == NULL:
            break
        chunks.append(chunk)
        n += chunk.array.length

    codes_array = new_codes(n)
    cdef int32_t[::1] codes = codes_array
    cdef Numbering numbering = Numbering()
    n = 0
    for chunk in chunks:
        if chunk.array.length:
            number_chunk(numbering, &chunk.array, layout[0], &codes[n])
            n += chunk.array.length
    labels = np.empty(numbering.count, object)
    cdef object[::1] texts = labels
    for i in range(numbering.count):
        if (i & SIGNAL_MASK) == 0:
            PyErr_CheckSignals()
        texts[i] = (<const char*>numbering.keys[i].start)[:numbering.keys[i].size].decode("utf-8")
    return codes_array, labels


def number_objects(list values):
    """As `number_rows`, for hashable Python objects."""
    cdef Py_ssize_t n = len(values), i
    codes_array, firsts_array = new_codes(n), new_codes(n)
    cdef int32_t[::1] codes = codes_array, firsts = firsts_array
    cdef dict seen = {}
    for i in range(n):
        if (i & SIGNAL_MASK) == 0:
            PyErr_CheckSignals()
        code = seen.get(values[i])
        if code is None:
            firsts[len(seen)] = i
            code = seen.setdefault(values[i], len(seen))
        codes[i] = code
    return codes_array, firsts_array[:len(seen)]


def mark(const integer[:] values, int64_t low, Py_ssize_t size):
    """Which of the `size` integers from `low` on are among `values`."""
    seen_array = np.zeros(size, np.uint8)
    cdef uint8_t[::1] seen = seen_array
    cdef uint64_t place
    cdef Py_ssize_t i
    for i in range(values.shape[0]):
        place = <uint64_t>values[i] - <uint64_t>low
        if place < <uint64_t>size:
            seen[place] = 1
    return seen_array.view(bool)


def look_up(const integer[:] values, const int32_t[::1] table, int64_t low=0):
    """`table[values - low]`, and -1 outside the table. NumPy's `take` would first copy the indices to 64 bits."""
    found_array = np.empty(values.shape[0], np.int32)
    cdef int32_t[::1] found = found_array
    cdef uint64_t place, size = table.shape[0]
    cdef Py_ssize_t i
    for i in range(values.shape[0]):
        place = <uint64_t>values[i] - <uint64_t>low
        found[i] = table[place] if place < size else -1
    return found_array


def by_group(const int32_t[::1] codes, Py_ssize_t n_groups):
    """Each code's place after a stable sort, by counting; and where each of the groups starts, and the last ends."""
    places_array, starts_array = new_codes(len(codes)), np.zeros(n_groups + 2, np.intp)
    cdef int32_t[::1] places = places_array
    cdef Py_ssize_t[::1] starts = starts_array
    cdef Py_ssize_t i
    for i in range(codes.shape[0]):
        if not 0 <= codes[i] < n_groups:
            raise ValueError(f"a code is outside 0 .. {n_groups - 1}")
        starts[codes[i] + 2] += 1
    for i in range(n_groups):
        starts[i + 2] += starts[i + 1]
    for i in range(codes.shape[0]):
        places[i] = starts[codes[i] + 1]
        starts[codes[i] + 1] += 1
    return places_array, starts_array[:n_groups + 1]


def moved(values, const int32_t[::1] places):
    """With row i at `places[i]`. Written to a few thousand places in turn, rows miss the cache less than if taken."""
    values = np.ascontiguousarray(values)
    found, n = np.zeros_like(values), len(places)
    cdef const uint8_t[::1] source = values.reshape(-1).view(np.uint8)
    cdef uint8_t[::1] target = found.reshape(-1).view(np.uint8)
    cdef Py_ssize_t size = len(source) // max(n, 1), i
    if len(values) != n or values.dtype.hasobject:
        raise ValueError("each place needs a row of numbers")
    for i in range(places.shape[0] if size else 0):
        if not 0 <= places[i] < places.shape[0]:
            raise ValueError("a place is outside the rows")
        if size == 4:
            memcpy(&target[4 * <Py_ssize_t>places[i]], &source[4 * i], 4)
        elif size == 8:
            memcpy(&target[8 * <Py_ssize_t>places[i]], &source[8 * i], 8)
        else:
            memcpy(&target[size * places[i]], &source[size * i], size)
    return found
