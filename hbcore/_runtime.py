"""What computations need from the process: BLAS threads, memory, cores, Ctrl-C and warnings."""

import contextvars
import os
import sys
import threading
import time
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, suppress
from functools import cache
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from hbcore._cgroups import cgroup_headroom
from hbcore._forks import FORK_LOCK, in_forked_child

T = TypeVar("T")

_SMALL_REQUEST = 32 * 10**6  # bytes; less than Python and numpy themselves take, so not worth a look-up
POLL_SECONDS = 0.04  # a wait without a timeout does not see Ctrl-C on Windows or in a notebook
_GRACE_SECONDS = 0.04

# In an executor's task: the file that appears when its caller no longer wants the result.
STOP_FILE: contextvars.ContextVar[str | None] = contextvars.ContextVar("stop_file", default=None)


class ConvergenceWarning(UserWarning):
    """An optimiser did not reach an optimum, or Markov chains were cut short or have not mixed."""


class NotEnoughMemoryError(ValueError, MemoryError):
    """A request was refused, before allocating, because it would not fit in memory."""


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning that points at the innermost line outside this package."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_globals.get("__name__", "").partition(".")[0] == "hbcore":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def available_cores() -> int:
    """The number of cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Workers:
    """Counts the threads that hbcore has at work. The cores that they leave idle serve the parts of their passes."""

    def __init__(self) -> None:
        self._count = 0
        self._allow: Callable[[int], object] = lambda count: None

    def report_to(self, allow: Callable[[int], object]) -> None:
        """It is told how many threads a pass may use, whenever that changes."""
        self._allow = allow
        self.add(0)

    def reset(self) -> None:
        self._count = 0
        self.add(0)

    def add(self, change: int) -> None:
        with FORK_LOCK:
            self._count = max(self._count + change, 0)
            self._allow(self.allowed())

    def allowed(self) -> int:
        """The threads that each worker may use."""
        cores, limit = available_cores(), os.environ.get("OMP_NUM_THREADS", "")  # which joblib and Dask set
        return max(min(cores // max(self._count, 1), int(limit) if limit.isdecimal() else cores), 1)


WORKERS = _Workers()
in_forked_child(WORKERS.reset)


def available_memory() -> int:
    """The bytes that can be taken without swapping, or passing a limit of the process or of its control groups."""
    import psutil

    process = psutil.Process()
    used = process.memory_info()
    left = [psutil.virtual_memory().available, cgroup_headroom(used.rss)]  # psutil reports the host
    if hasattr(process, "rlimit"):
        for resource, size in (psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data):  # ulimit -v and -d
            if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                left.append(limit - size)
    return max(int(min(left)), 0)


def format_bytes(n_bytes: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB", "TB", "PB"):
        if n_bytes < 999.5 or unit == "PB":
            break
        n_bytes /= 1000
    return f"{n_bytes:.3g} {unit}"


def require_memory(n_bytes: float, what: str, way_out: str) -> None:
    """Refuse a request that cannot fit: "<what> would take 80 GB of memory, but 12 GB is available; <way_out>"."""
    if n_bytes > _SMALL_REQUEST and n_bytes > (available := available_memory()):
        raise NotEnoughMemoryError(
            f"{what} would take {format_bytes(n_bytes)} of memory, "
            f"but {format_bytes(available)} is available; {way_out}"
        )


@cache
def _blas_libraries() -> Any:
    import scipy.linalg  # noqa: F401  (loads scipy's BLAS and numpy's: the controller sees only what is loaded)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


@cache
def _no_libraries() -> Any:
    """A controller that has nothing to ask or to restore."""
    return _blas_libraries().select(internal_api=[])


def _limit_is_per_thread(library: Any) -> bool:
    return library.internal_api == "mkl" or getattr(library, "threading_layer", None) == "openmp"


def _set_blas_threads(counts: Iterable[tuple[Any, int]]) -> None:
    for library, count in counts:
        library.set_num_threads(count)
    # threadpoolctl ignores all other threads until the one that set OpenBLAS's limit has left a `with` block.
    with _no_libraries().limit(limits=None):
        pass


class _SingleBlasThread:
    """A limit on the whole process, as in the wheels' OpenBLAS, is lifted only by the last thread to leave."""

    def __init__(self) -> None:
        self._depths: Counter[int] = Counter()  # by thread
        self._original: dict[Any, int] = {}

    def __enter__(self) -> None:
        thread = threading.get_ident()
        with FORK_LOCK:
            if not self._depths:
                self._original = {library: library.num_threads for library in _blas_libraries().lib_controllers}
            if thread not in self._depths:
                _set_blas_threads((library, 1) for library in self._original)
            self._depths[thread] += 1

    def __exit__(self, *exception: object) -> None:
        thread = threading.get_ident()
        with FORK_LOCK:
            self._depths[thread] -= 1
            if self._depths[thread] == 0:
                del self._depths[thread]
                _set_blas_threads(
                    (library, count)
                    for library, count in self._original.items()
                    if not self._depths or _limit_is_per_thread(library)
                )

    def forget_other_threads(self) -> None:
        """After a fork, where they will never leave."""
        thread, was_limited = threading.get_ident(), bool(self._depths)
        self._depths = Counter({thread: self._depths[thread]} if thread in self._depths else {})
        if was_limited and not self._depths:
            _set_blas_threads(self._original.items())


_SINGLE_BLAS_THREAD = _SingleBlasThread()
in_forked_child(_SINGLE_BLAS_THREAD.forget_other_threads)


def single_blas_thread() -> AbstractContextManager[None]:
    """A context in which numpy's and scipy's BLAS use one thread. It nests; each worker thread enters it too."""
    return _SINGLE_BLAS_THREAD


def stop_if_abandoned() -> None:
    """End an executor's task whose caller has met Ctrl-C or an error."""
    if (path := STOP_FILE.get()) is not None and os.path.exists(path):
        raise CancelledError


def drain(waiting: deque[T]) -> Iterator[T]:
    """Take items from a queue that other threads share, until it is empty."""
    with suppress(IndexError):
        while True:
            yield waiting.popleft()


def run_on_threads(
    functions: Sequence[Callable[[], T]],
    cancel: Callable[[], object] | None = None,
    tick: Callable[[], object] | None = None,
) -> list[T]:
    """Call each function on a thread of its own and return the results, calling `tick` now and then meanwhile.

    On Ctrl-C, or when a function raises, `cancel` is called and the exception propagates almost at once. A thread
    that is slow to obey is left to finish by itself, so each function must own what it writes to.
    """
    results: list[Any] = [None] * len(functions)
    outcomes: SimpleQueue[BaseException | None] = SimpleQueue()

    def work(index: int) -> None:
        failure = None
        WORKERS.add(1)
        try:
            results[index] = functions[index]()
        except BaseException as error:
            failure = error
        WORKERS.add(-1)
        outcomes.put(failure)

    running = 0
    try:
        for index in range(len(functions)):
            # Not daemons: the interpreter must not unload BLAS under a running thread.
            threading.Thread(target=contextvars.copy_context().run, args=(work, index), daemon=False).start()
            running += 1
        while running:
            try:
                failure = outcomes.get(timeout=POLL_SECONDS)
            except Empty:
                failure = None
            else:
                running -= 1
            if failure is not None:
                raise failure
            stop_if_abandoned()
            if tick is not None:
                tick()
    except BaseException:
        if cancel is not None:
            cancel()
        deadline = time.monotonic() + _GRACE_SECONDS
        with suppress(Empty):
            for _ in range(running):
                outcomes.get(timeout=max(deadline - time.monotonic(), 0))
        raise
    return results


def run_interruptibly(function: Callable[[], T], cancel: Callable[[], object] | None = None, *, long: bool = True) -> T:
    """Make a call that releases the GIL so that, if `long`, Ctrl-C returns at once. `cancel` asks it to stop."""
    return run_on_threads([function], cancel)[0] if long else function()
