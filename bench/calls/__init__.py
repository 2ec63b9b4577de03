"""Every public call on a small and a large input, beside a baseline. Run `python -m bench.calls --help`.

A topic is a function of `large` that returns its variables and its table. A row of the table is a Python expression,
or a pair of that and a baseline: the same job by a peer or in plain NumPy, SciPy or pandas.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any


@dataclass(frozen=True)
class Fresh:
    """A variable that caches what it computes, and so is made anew before each timed call."""

    make: Callable[[], Any]


def lazily(make):
    """A variable that is made once, and only if a call needs it."""
    return Fresh(cache(make))
