"""Files that are well formed, checksums included, but whose parts do not fit together."""

import copy
import io
import json
import zipfile

import numpy as np

_VALUES = [None, True, 0, -1, 1, 2, 7, 2**31, 0.5, -1e300, {"float": "nan"}, "", "x", [], {"tuple": []}, {"dict": []}]


def read_members(path):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    return json.loads(members.pop("hbcore.json")), members


def write_members(path, document, members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, contents in {"hbcore.json": json.dumps(document), **members}.items():
            archive.writestr(name, contents)


def as_npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def _places(container, trail):
    """Of a long list, only the first few."""
    for key, value in container.items() if isinstance(container, dict) else enumerate(container):
        is_pair = isinstance(value, list) and len(value) == 2 and isinstance(value[0], str)
        if isinstance(key, int) and key > 3 and not isinstance(value, list | dict):
            return
        own = f"{trail}.{value[0] if is_pair else key}"
        yield container, key, own
        if isinstance(value, list | dict):
            yield from _places(value, own)


def _changed_array(array, rng):
    def with_one(value):
        changed = array.copy()
        changed.flat[rng.integers(array.size)] = value
        return changed

    changes = {"more axes": lambda: array[None], "other type": lambda: array.astype(rng.choice(list("?bqfd")))}
    if array.ndim and array.size:
        changes |= {"shorter": lambda: array[1:], "narrower": lambda: array[..., 1:], "empty": lambda: array[:0]}
        changes |= {"longer": lambda: np.concatenate([array, array]), "reversed": lambda: array[::-1]}
        changes |= {"zeros": lambda: np.zeros_like(array), "turned": lambda: array.T}
        values = {"f": [np.nan, np.inf, -1, 0, 1e300, 1e-300, 1e9], "i": [-1, 0, 12, 2**30]}
        changes |= {
            f"one {x}": lambda x=x: with_one(np.array(x).astype(array.dtype)) for x in values.get(array.dtype.kind, [])
        }
    name = rng.choice(list(changes))
    with np.errstate(all="ignore"):
        return changes[name](), name


def mutated(document, members, rng):
    """Copies with one value or array changed, and which."""
    document, members = copy.deepcopy(document), dict(members)
    places = [place for entry in document["objects"] for place in _places(entry["fields"], entry["kind"])]
    arrays = [place for place in places if place[1] == "array"]
    if arrays and rng.random() < 0.6:
        container, key, trail = arrays[rng.integers(len(arrays))]
        array, how = _changed_array(np.load(io.BytesIO(members[container[key]])), rng)
        members[container[key]] = as_npy(array)
        return document, members, f"{trail}: {how}"
    container, key, trail = places[rng.integers(len(places))]
    old, (other, other_key, _) = container[key], places[rng.integers(len(places))]
    choices = [_VALUES[rng.integers(len(_VALUES))], copy.deepcopy(other[other_key])]
    if isinstance(old, int | float):
        choices += [old + 1, old - 1, not old]
    elif isinstance(old, list):
        choices += [old[1:], old + old[-1:], old[::-1]]
    container[key] = choices[rng.integers(len(choices))]
    return document, members, f"{trail}: {str(container[key])[:40]}"
