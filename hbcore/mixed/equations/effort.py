"""Running a compiled linear-algebra job in the way that suits its size."""

from collections.abc import Callable
from typing import TypeVar

from hbcore._runtime import run_interruptibly, single_blas_thread, stop_if_abandoned

T = TypeVar("T")

_BRIEF = 3e4  # nanoseconds for one factorisation: too little for BLAS to start threads
_LONG = 3e5  # enough that the whole job may outlast a user's patience after Ctrl-C


def run_job(job: Callable[[], T], cancel: Callable[[], object], cost: float) -> T:
    """A factorisation has threads of its own, so BLAS gets none."""
    stop_if_abandoned()
    if cost <= _BRIEF:
        return job()

    def run() -> T:
        with single_blas_thread():
            return job()

    return run_interruptibly(run, cancel) if cost > _LONG else run()
