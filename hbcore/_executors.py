"""Independent tasks, run here or on the caller's executor."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, TypeAlias, TypeVar

from hbcore._runtime import POLL_SECONDS, STOP_FILE, stop_if_abandoned

T = TypeVar("T")
ExecutorLike: TypeAlias = Any  # None, a concurrent.futures.Executor or a Dask Client


def as_executor(executor: ExecutorLike) -> Executor | None:
    if "distributed" in sys.modules and isinstance(executor, sys.modules["distributed"].Client):
        return executor.get_executor(pure=False)  # or Dask would hash every task's arguments
    if executor is not None and not isinstance(executor, Executor):
        raise TypeError(
            f"executor must be a concurrent.futures.Executor or a Dask Client, not {type(executor).__name__}"
        )
    return executor


def map_tasks(
    function: Callable[..., T],
    *arguments: Iterable[Any],
    executor: ExecutorLike,
    finished: Callable[[int, T], object] | None = None,
) -> list[T]:
    """As `list(map(function, *arguments))`. `finished` gets each task's place and result, on this thread, as it ends.

    Ctrl-C or the first error cancels the tasks that have not begun, and stops those that run on this machine. The
    executor stays open. A task must leave its arguments unchanged, because a cluster reruns it when its worker dies.
    """
    executor, tasks = as_executor(executor), zip(*arguments, strict=True)
    results: dict[int, T] = {}

    def record(place: int, result: T) -> None:
        results[place] = result
        if finished is not None:
            finished(place, result)

    if executor is None:
        for place, task in enumerate(tasks):
            record(place, function(*task))
        return list(results.values())
    waiting: dict[Future[T], int] = {}
    ended: SimpleQueue[Future[T]] = SimpleQueue()
    stop_file = os.path.join(tempfile.gettempdir(), f"hbcore-stop-{os.urandom(16).hex()}")
    try:
        for place, task in enumerate(tasks):
            future = executor.submit(_run_task, stop_file, function, *task)
            waiting[future] = place
            future.add_done_callback(ended.put)
        while waiting:
            ready = None
            with suppress(Empty):
                ready = ended.get(timeout=POLL_SECONDS)
            if ready is not None:
                record(waiting.pop(ready), ready.result())
    finally:
        _abandon(list(waiting), Path(stop_file))
    return [results[place] for place in range(len(results))]


def _run_task(stop_file: str, function: Callable[..., T], *arguments: Any) -> T:
    token = STOP_FILE.set(stop_file)
    try:
        stop_if_abandoned()
        return function(*arguments)
    finally:
        STOP_FILE.reset(token)


def _abandon(futures: list[Future[Any]], stop_file: Path) -> None:
    """A process pool cannot cancel what it has queued for its workers, so a file tells them, until all have ended."""
    if not (begun := [future for future in futures if not future.cancel()]):
        return

    def clear(_: object) -> None:
        if all(future.done() for future in begun):
            stop_file.unlink(missing_ok=True)

    with suppress(OSError):  # a full disk must not hide the caller's exception
        stop_file.touch(exist_ok=False)
    for future in begun:
        future.add_done_callback(clear)
