"""Files with valid checksums whose contents do not fit together. They never crash the interpreter or hang it."""

import io
import json
import random
import zipfile
from contextlib import suppress
from functools import cache

import numpy as np
import pytest

import hbcore as hb
from tests.oracles.mixed import random_table

pytestmark = pytest.mark.filterwarnings("ignore")

TABLE = random_table(np.random.default_rng(5))[:80].assign(up=lambda t: t.y > t.y.median(), t=np.arange(80))
TABLE["animal"] = TABLE.t % 30 + 1
IDS = np.arange(1, 31)
MODELS = {
    "gaussian": ("y ~ poly(x, 2) + f + (x | a) + (1 | b)", {}),
    "iterative": ("y ~ x + (1 | a) + (1 | b)", {"solver": "iterative"}),
    "binomial": ("up ~ x + (1 | a)", {"family": "binomial"}),
    "heavy tails": ("y ~ x + (1 | a)", {"family": "student_t"}),
    "traits": ("cbind(y, z) ~ x + (1 | a)", {}),
    "ar1": ("y ~ x + (1 | a)", {"ar1": ("t", "a")}),
    "animal": ("y ~ x + (1 | animal)", {"relations": {"animal": hb.Pedigree(IDS, IDS // 2, IDS // 5)}}),
    "shrinkage": ("y ~ x * f + (1 | a)", {"priors": {"beta": hb.Horseshoe()}}),
}
RESULTS = [(name, kind) for name in MODELS for kind in ("fit", "posterior") if (name, kind) != ("shrinkage", "fit")]
RESULTS.append(("gaussian", "sums"))
VALUES = [None, True, -1, 0, 1, 2, 10**6, 2**63, 0.5, 1e300, "", "a", [], {"float": "nan"}, {"dict": []}, {"tuple": []}]
CHANGES = [
    lambda array: array[:-1],
    lambda array: array[..., :0],
    lambda array: array[..., None],
    lambda array: np.concatenate([array, array]),
    lambda array: np.flip(array),
    lambda array: array.T,
    lambda array: array * 0,
    lambda array: array + 1,
    lambda array: array * 10**6,
    lambda array: -1 - array,
    lambda array: array * np.nan,
    lambda array: array * 1e300,
    lambda array: array.astype(np.int8),
]


@cache
def result(name, kind):
    if kind == "sums":
        return hb.CrossProducts("y ~ x + f + (x | a) + (1 | b)").update(TABLE)
    model = hb.MixedModel(MODELS[name][0], TABLE, **MODELS[name][1])
    return model.fit() if kind == "fit" else model.sample(8, warmup=20, chains=1, rng=1)


def places(value):
    """Every (container, key) in a JSON document."""
    for key in range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ():
        yield value, key
        yield from places(value[key])


def damage(source, target, chance):
    with zipfile.ZipFile(source) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    if chance.random() < 0.5:
        document = json.loads(members["hbcore.json"])
        everywhere = list(places(document["objects"]))
        (container, key), (other, other_key) = chance.sample(everywhere, 2)
        container[key] = json.loads(json.dumps(chance.choice([*VALUES, *8 * [other[other_key]]])))
        members["hbcore.json"] = json.dumps(document)
    else:
        name, buffer = chance.choice(list(members)[1:]), io.BytesIO()
        array = np.load(io.BytesIO(members[name]))
        with suppress(IndexError, TypeError, ValueError, OverflowError):
            changed = chance.choice(CHANGES)(array)
            if changed.shape == array.shape and chance.random() < 0.5:  # one entry alone
                place = chance.randrange(array.size)
                array.flat[place] = changed.flat[place]
            else:
                array = changed
        np.save(buffer, array)
        members[name] = buffer.getvalue()
    with zipfile.ZipFile(target, "w") as archive:
        for name, contents in members.items():
            archive.writestr(name, contents)


USES = {
    "fit": [str, lambda fit: fit.predict(TABLE), lambda fit: fit.random_se, lambda fit: fit.refit(TABLE.z)],
    "posterior": [str, lambda post: post.predict(TABLE), lambda post: post.extend(3), lambda post: post.residuals()],
    "sums": [lambda sums: sums.model().fit(), lambda sums: sums.update(TABLE).model().fit()],
}


def load_and_use(path, kind):
    """Whether it was refused. A made-up result may fail later in any way that Python can catch."""
    try:
        loaded = hb.load(path)
    except ValueError:
        return True
    for use in USES[kind]:
        with suppress(Exception):
            use(loaded)
    return False


@pytest.mark.parametrize(("name", "kind"), RESULTS)
@pytest.mark.parametrize("trials", [12, pytest.param(300, marks=pytest.mark.slow)])
def test_inconsistent_files(name, kind, trials, tmp_path):
    result(name, kind).save(tmp_path / "good")
    assert not load_and_use(tmp_path / "good", kind)
    refused = 0
    for trial in range(trials):
        damage(tmp_path / "good", tmp_path / "bad", random.Random(f"{name} {kind} {trial}"))
        refused += load_and_use(tmp_path / "bad", kind)
    assert refused


@pytest.mark.parametrize(
    "document",
    ["[" * 10**5, '{"format": 1, "hbcore": "0", "objects": [], "result": ' + "[" * 900 + "]" * 900 + "}"],
    ids=["unclosed", "nested"],
)
def test_a_deep_document_is_refused(document, tmp_path):
    with zipfile.ZipFile(tmp_path / "deep", "w") as archive:
        archive.writestr("hbcore.json", document)
    with pytest.raises(ValueError, match=r"damaged|not a result"):
        hb.load(tmp_path / "deep")
