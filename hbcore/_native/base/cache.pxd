cdef extern from *:
    """
    #if defined(__GNUC__)
    /* Without the empty statement, GCC drops every call of a function that only prefetches. */
    #define hb_prefetch(address) do { __builtin_prefetch(address); __asm__ volatile(""); } while (0)
    #else
    #define hb_prefetch(address) ((void)0)
    #endif
    """
    void prefetch "hb_prefetch"(const void* address) noexcept nogil  # a hint, so the address need not be valid
