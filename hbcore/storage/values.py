"""Values as JSON. Anything but null, a truth value, a finite number, text or a list is `{tag: contents}`."""

import math
import sys
from collections.abc import Callable, Hashable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

import numpy as np

from hbcore._saveable import Outside
from hbcore.storage.kinds import call_with, kind_named, kind_of

_ARRAY_KINDS = "biufMm"
_AS_TEXT: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {  # a datetime is also a date
    "datetime": (datetime, datetime.isoformat, datetime.fromisoformat),
    "date": (date, date.isoformat, date.fromisoformat),
    "time": (time, time.isoformat, time.fromisoformat),
    "decimal": (Decimal, str, Decimal),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "float": (float, float.__repr__, float),
}


class Writer:
    """Collects the `arrays` and `objects` that values refer to. One that is met twice is written once."""

    def __init__(self) -> None:
        self.has_renamed = False  # whether a label became its text
        self.arrays: dict[str, np.ndarray] = {}
        self.objects: list[dict[str, Any]] = []  # each refers only to earlier ones
        self._written: dict[int, tuple[Any, Any]] = {}  # holds the value too, so that its id stays its own

    def write(self, value: Any) -> Any:
        if isinstance(value, np.generic) and value.dtype.kind in "biufUS":
            value = float(value) if value.dtype.kind == "f" else value.item()
        if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
            return value
        if id(value) not in self._written:
            self._written[id(value)] = value, self._tagged(value)
        return self._written[id(value)][1]

    def _each(self, values: Any) -> list[Any]:
        values = list(values)
        return values if set(map(type, values)) <= {str, int} else list(map(self.write, values))

    def _tagged(self, value: Any) -> Any:
        if found := kind_of(value):
            name, kind = found
            fields = {key: self.write(item) for key, item in kind.write(value).items()}
            self.objects.append({"kind": name, "fields": fields})
            return {"object": len(self.objects) - 1}
        if isinstance(value, list):
            return self._each(value)
        if isinstance(value, tuple):
            return {"tuple": self._each(value)}
        if isinstance(value, Mapping):
            return {"dict": [self._each(pair) for pair in value.items()]}
        if isinstance(value, range | slice):
            return {type(value).__name__: self._each([value.start, value.stop, value.step])}
        if isinstance(value, np.generic):
            return {"item": self._array(np.asarray(value))}
        if isinstance(value, np.ndarray) or (hasattr(value, "__array__") and not _is_from_hbcore(value)):
            return self._array(np.asarray(value))
        if isinstance(value, Outside):
            return {"function": value.name}
        if isinstance(value, timedelta):
            return {"timedelta": [value.days, value.seconds, value.microseconds]}
        for tag, (cls, to_text, _) in _AS_TEXT.items():
            if isinstance(value, cls) and not _is_missing_time(value):
                return {tag: to_text(value)}
        if callable(value) or not isinstance(value, Hashable) or _is_from_hbcore(value):
            raise TypeError(
                f"a {type(value).__name__} cannot be saved; a file holds plain values and hbcore's own types"
            )
        self.has_renamed = True
        return str(value)  # a label of some other type, which is matched with new data by this text

    def _array(self, array: np.ndarray) -> Any:
        if array.dtype.kind not in _ARRAY_KINDS:
            return {"labels": [list(array.shape), self._each(array.ravel().tolist())]}
        name = f"arrays/{len(self.arrays)}.npy"
        self.arrays[name] = array
        return {"array": name}


def _is_from_hbcore(value: Any) -> bool:
    return any(cls.__module__.startswith("hbcore.") for cls in type(value).__mro__)


def _is_missing_time(value: Any) -> bool:
    return value is getattr(sys.modules.get("pandas"), "NaT", None)


class Reader:
    """`wanted` gets the names of the user's functions that the file refers to."""

    def __init__(self, read_array: Callable[[str], np.ndarray], functions: Mapping[str, Any]) -> None:
        self.wanted: list[str] = []
        self._read_array, self._functions = read_array, functions
        self._arrays: dict[str, np.ndarray] = {}
        self._objects: list[Any] = []

    def read_document(self, document: Mapping[str, Any]) -> Any:
        for entry in document["objects"]:
            fields = {key: self.read(item) for key, item in entry["fields"].items()}
            self._objects.append(call_with(kind_named(entry["kind"]).read, fields))
        return self.read(document["result"])

    def read(self, value: Any) -> Any:
        if isinstance(value, list):
            return value if set(map(type, value)) <= {str, int} else list(map(self.read, value))
        if not isinstance(value, dict):
            return value
        ((tag, contents),) = value.items()
        contents = self.read(contents)
        match tag:
            case "object":
                return self._objects[contents]
            case "tuple":
                return tuple(contents)
            case "dict":
                return dict(contents)
            case "range":
                return range(*contents)
            case "slice":
                return slice(*contents)
            case "item":
                return contents[()]
            case "array":
                return self._array(contents)
            case "labels":
                return np.fromiter(contents[1], object, len(contents[1])).reshape(contents[0])
            case "function" if isinstance(contents, str):
                self.wanted.append(contents)
                return self._functions.get(contents, Outside(contents))
            case "timedelta":
                return timedelta(*contents)
        return _AS_TEXT[tag][2](contents)

    def _array(self, name: str) -> np.ndarray:
        if name not in self._arrays:
            array = self._read_array(name)
            if array.dtype.kind not in _ARRAY_KINDS:
                raise ValueError(f"{name} holds {array.dtype}")
            self._arrays[name] = array.astype(array.dtype.newbyteorder("="), copy=False)
        return self._arrays[name]
