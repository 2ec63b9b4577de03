"""Running a compiled linear-algebra job in the way that suits its size."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import TypeVar

from hbcore._runtime import run_interruptibly, single_blas_thread, stop_if_abandoned

T = TypeVar("T")

_BRIEF = 3e4  # nanoseconds for one factorisation: too little for BLAS to start threads
_LONG = 3e5  # enough that the whole job may outlast a user's patience after Ctrl-C
_WIDE = 1500  # columns of a dense block; below it BLAS threads gain little, and lose tenfold on a busy machine


def run_job(job: Callable[[], T], cancel: Callable[[], object], cost: float, widest: int) -> T:
    stop_if_abandoned()
    if cost <= _BRIEF:
        return job()

    def run() -> T:
        with single_blas_thread() if widest < _WIDE else nullcontext():
            return job()

    return run_interruptibly(run, cancel) if cost > _LONG else run()
