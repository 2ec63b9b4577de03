"""Telling a refusal from an accident that happens to raise the same exception."""

import traceback
from contextlib import contextmanager
from pathlib import Path

import hbcore

PACKAGE = str(Path(hbcore.__file__).parent)


def is_clear(error):
    """Whether it is a ValueError or TypeError that hbcore raised on purpose, or NumPy's about broadcasting."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    if frame.filename.endswith(".pyx"):
        ours = frame.name.startswith("hbcore")
    else:
        ours = frame.filename.startswith(PACKAGE) and frame.line.startswith("raise")
    return isinstance(error, ValueError | TypeError) and (ours or "broadcast" in str(error))


@contextmanager
def refused_clearly(subject):
    """The block runs to its end, or stops at a clear refusal."""
    try:
        yield
    except Exception as error:
        if not is_clear(error):
            error.add_note(f"the input was {subject!a:.500}")
            raise
