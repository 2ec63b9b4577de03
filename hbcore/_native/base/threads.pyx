"""Helper threads, which share the parts of a pass with its caller.

Starting a thread, or waking one, can take a quarter of a millisecond. So a helper polls for the next pass for a short
while, and then ends. The caller never waits for a helper to arrive: it takes whatever parts are left.
"""

from cpython.pythread cimport (NOWAIT_LOCK, PyThread_acquire_lock, PyThread_allocate_lock, PyThread_release_lock,
                               PyThread_type_lock)

from hbcore._runtime import WORKERS, in_forked_child


cdef extern from *:
    """
    #include <time.h>
    static void hb_help(void);
    #ifdef _WIN32
    #include <process.h>
    #include <windows.h>
    static void __cdecl hb_body(void* unused) { hb_help(); }
    static int hb_start(void) { return _beginthread(hb_body, 0, NULL) != (uintptr_t)-1; }
    static double hb_now(void) {
        LARGE_INTEGER count, rate;
        QueryPerformanceCounter(&count), QueryPerformanceFrequency(&rate);
        return (double)count.QuadPart / rate.QuadPart;
    }
    #define hb_yield() SwitchToThread()
    #define hb_nap() Sleep(1)
    #else
    #include <pthread.h>
    #include <sched.h>
    static void* hb_body(void* unused) { hb_help(); return NULL; }
    static int hb_start(void) {
        pthread_t thread;
        return pthread_create(&thread, NULL, hb_body, NULL) == 0 && (pthread_detach(thread), 1);
    }
    static double hb_now(void) {
        struct timespec now;
        clock_gettime(CLOCK_MONOTONIC, &now);
        return now.tv_sec + 1e-9 * now.tv_nsec;
    }
    #define hb_yield() sched_yield()
    #define hb_nap() nanosleep(&(struct timespec){0, 100000}, NULL)
    #endif
    """
    bint start_helper "hb_start"() noexcept nogil
    double now "hb_now"() noexcept nogil
    void yield_core "hb_yield"() noexcept nogil
    void nap "hb_nap"() noexcept nogil

cdef double PATIENCE = 2e-3  # seconds of polling

# The one pass that helpers serve. All is written under the lock; polling reads the counts without it.
cdef PyThread_type_lock lock
cdef Task shared_task
cdef void* shared_job
cdef volatile Py_ssize_t first_left, end_left, n_unfinished, n_helpers
cdef volatile int most_threads = 1


def allow(int count):
    """Let each pass from now on use this many threads, the caller's included."""
    global most_threads
    most_threads = max(count, 1)


def _start_afresh():
    """A forked child has no helpers, and one of them may have held the lock."""
    global lock, shared_task, first_left, end_left, n_helpers
    lock, shared_task, first_left, end_left, n_helpers = PyThread_allocate_lock(), NULL, 0, 0, 0
    if lock == NULL:
        raise MemoryError()


_start_afresh()
in_forked_child(_start_afresh)
WORKERS.report_to(allow)


cdef inline void acquire() noexcept nogil:
    while not PyThread_acquire_lock(lock, NOWAIT_LOCK):  # it is held for a few instructions, too briefly to sleep
        yield_core()


cdef bint run_one(bint is_caller) noexcept nogil:
    """False if no part is left. Helpers take them from the end, so that a core tends to meet the same data again."""
    global first_left, end_left, n_unfinished
    acquire()
    cdef Py_ssize_t part = -1 if first_left == end_left else first_left if is_caller else end_left - 1
    if part >= 0:
        first_left, end_left = first_left + is_caller, end_left - (not is_caller)
    PyThread_release_lock(lock)
    if part < 0:
        return False
    shared_task(shared_job, part)
    acquire()
    n_unfinished -= 1
    PyThread_release_lock(lock)
    return True


cdef void count_helpers(Py_ssize_t change) noexcept nogil:
    global n_helpers
    acquire()
    n_helpers += change
    PyThread_release_lock(lock)


cdef void help_out "hb_help"() noexcept nogil:
    cdef double latest = now()
    while now() < latest + PATIENCE and n_helpers < most_threads:
        if first_left < end_left and run_one(False):
            latest = now()
        else:
            yield_core()
    count_helpers(-1)


cdef bint share(Task task, void* job, Py_ssize_t n_parts) noexcept nogil:
    """Offer this pass to the helpers, unless they serve another."""
    global shared_task, shared_job, first_left, end_left, n_unfinished
    acquire()
    cdef bint is_free = shared_task == NULL
    if is_free:
        shared_task, shared_job, first_left, end_left, n_unfinished = task, job, 0, n_parts, n_parts
    PyThread_release_lock(lock)
    return is_free


cdef void run_parts(Task task, void* job, Py_ssize_t n_parts) noexcept nogil:
    """Call task(job, part) for each part, and wait for them all."""
    global shared_task
    cdef Py_ssize_t count = min(n_parts, <Py_ssize_t>most_threads), part
    if count < 2 or not share(task, job, n_parts):
        for part in range(n_parts):
            task(job, part)
        return
    for _ in range(n_helpers + 1, count):
        count_helpers(1)
        if not start_helper():
            count_helpers(-1)
    while run_one(True):
        pass
    cdef double since = now()
    while n_unfinished:
        if now() < since + PATIENCE:
            yield_core()
        else:
            nap()
    acquire()  # which also makes the helpers' results visible
    shared_task = NULL
    PyThread_release_lock(lock)
