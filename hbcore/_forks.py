"""Forking while other threads compute. The child has none of those threads, so it must inherit no lock of theirs."""

import os
import sys
import threading
import time
from collections.abc import Callable
from functools import cached_property
from types import FrameType

FORK_LOCK = threading.RLock()  # a fork waits for it; hold it briefly, around calls that take other libraries' locks
_PATIENCE_SECONDS = 30.0  # an import may itself be waiting for the thread that forks


def in_forked_child(function: Callable[[], object]) -> None:
    """Have the child of every fork call this first."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function)


def _is_importing(frame: FrameType | None) -> bool:
    """Whether a thread is in an import that this package began. It holds that module's lock."""
    importing = False
    while frame is not None:
        importing |= frame.f_code.co_name == "_find_and_load"
        if importing and frame.f_globals.get("__name__", "").partition(".")[0] == "hbcore":
            return True
        frame = frame.f_back
    return False


def _before_fork() -> None:
    own, deadline = threading.get_ident(), time.monotonic() + _PATIENCE_SECONDS
    FORK_LOCK.acquire()
    while time.monotonic() < deadline and any(
        _is_importing(frame) for thread, frame in sys._current_frames().items() if thread != own
    ):
        FORK_LOCK.release()
        time.sleep(0.005)
        FORK_LOCK.acquire()


def _renew_property_locks() -> None:
    """Python 3.11 computes a `cached_property` under one lock for all the instances of its class."""
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == "hbcore"]
    for kind in {value for module in modules for value in vars(module).values() if isinstance(value, type)}:
        for attribute in vars(kind).values():
            if isinstance(attribute, cached_property):
                vars(attribute)["lock"] = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=FORK_LOCK.release, after_in_child=FORK_LOCK.release)
if sys.version_info < (3, 12):
    in_forked_child(_renew_property_locks)
