"""Saving loses nothing, and loading trusts nothing."""

import io
import json
import os
import pickle
import zipfile

import numpy as np
import pytest

import hbcore as hb
from tests.catalogue import MIXED, table
from tests.storage.mutations import as_npy, read_members, write_members


@pytest.fixture(scope="module")
def fit():
    return MIXED["slopes"]().fit()


@pytest.fixture
def path(fit, tmp_path):
    fit.save(tmp_path / "fit.hb")
    return tmp_path / "fit.hb"


def rewrite(path, change, compression=zipfile.ZIP_STORED):
    document, members = read_members(path)
    change(document, members)
    write_members(path, document, members, compression)


def fields(document, kind):
    return next(entry["fields"] for entry in document["objects"] if entry["kind"] == kind)


def test_other_programs_can_read_the_file_as_documented(fit, path):
    with np.load(path) as archive:
        document = json.loads(archive["hbcore.json"])
        estimate = dict(fields(document, "mixed.MixedFit")["found"]["dict"])
        np.testing.assert_array_equal(archive[estimate["beta"]["array"]], fit.fixed)
    assert (document["format"], document["hbcore"]) == (2, hb.__version__)


def test_columns_that_the_model_does_not_use_stay_out(tmp_path):
    hb.MixedModel("y ~ x + (1 | g)", table().assign(patient="Secret")).fit().save(tmp_path / "fit.hb")
    contents = (tmp_path / "fit.hb").read_bytes()
    assert b"Secret" not in contents
    assert b"patient" not in contents
    assert str(tmp_path).encode() not in contents


@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError("No space left on device")])
@pytest.mark.parametrize("step", ["numpy.lib.format.write_array", "os.fsync"])
def test_a_failed_save_leaves_the_earlier_file(path, step, failure, monkeypatch):
    def fail(*arguments, **options):
        raise failure

    before = path.read_bytes()
    monkeypatch.setattr(step, fail)
    with pytest.raises((KeyboardInterrupt, OSError)):
        MIXED["crossed"]().fit().save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(os.name != "posix", reason="modes and links")
def test_a_save_keeps_the_mode_and_follows_a_link(fit, path):
    path.chmod(0o600)
    (link := path.with_name("link")).symlink_to(path)
    MIXED["crossed"]().fit().save(str(link))
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o600
    assert hb.load(path).loglik != fit.loglik


def test_a_bad_path_is_named(fit, tmp_path):
    with pytest.raises(FileNotFoundError, match="folder does not exist"):
        fit.save(tmp_path / "nowhere" / "fit.hb")
    with pytest.raises(ValueError, match="not a regular file"):
        fit.save(tmp_path)
    with pytest.raises(FileNotFoundError):
        hb.load(tmp_path / "absent.hb")


def test_truncated_and_foreign_files_are_refused(fit, path):
    whole = path.read_bytes()
    np.savez(arrays := io.BytesIO(), x=np.ones(3))
    foreign = [b"", b"y,x\n1,2\n", pickle.dumps(fit), arrays.getvalue()]
    for contents in [*foreign, *(whole[:end] for end in range(1, len(whole), 997))]:
        path.write_bytes(contents)
        with pytest.raises(ValueError, match="not a result that hbcore saved, or is cut short"):
            hb.load(path)


def test_a_changed_bit_is_refused_or_harmless(fit, path):
    whole, refused = path.read_bytes(), 0
    for place in np.random.default_rng(0).integers(len(whole), size=100):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :])
        try:
            loaded = hb.load(path)
        except ValueError:
            refused += 1
        else:
            np.testing.assert_array_equal(loaded.predict(), fit.predict())
    assert refused > 70


def test_a_newer_format_asks_for_an_upgrade(path):
    rewrite(path, lambda document, _: document.update(format=3, hbcore="9.0"))
    with pytest.raises(ValueError, match=r"hbcore 9\.0 in a newer format"):
        hb.load(path)


def test_compressed_members_are_refused(path):
    rewrite(path, lambda *_: None, zipfile.ZIP_DEFLATED)
    with pytest.raises(ValueError, match="compressed"):
        hb.load(path)


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("place", ["array", "kind", "formula", "attribute"])
def test_loading_runs_no_code(path, place):
    mark = path.with_name("mark")

    def change(document, members):
        if place == "array":
            members["arrays/0.npy"] = as_npy(np.array([Trap(mark)]))
        elif place == "kind":
            document["objects"][0] = {"kind": "os.mkdir", "fields": {"path": str(mark)}}
        else:
            call = f"__import__('os').mkdir('{mark}')" if place == "formula" else f"x.tofile('{mark}')"
            fields(document, "formula.Encoder")["formula"] = f"z ~ {call} + (x | g) + (1 | h:f)"

    rewrite(path, change)
    with pytest.raises(ValueError, match=r"damaged|known function"):
        hb.load(path).predict(table())
    assert not mark.exists()


@pytest.mark.parametrize("code", [-1, 12])
def test_codes_out_of_range_never_reach_a_kernel(fit, path, code):
    def change(document, members):
        members[fields(document, "formula.GroupingFactor")["codes"]["array"]] = as_npy(np.full(fit.n_obs, code, "i4"))

    rewrite(path, change)
    with pytest.raises(ValueError, match="levels and columns of g do not fit"):
        hb.load(path)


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


def test_a_sparse_matrix_whose_rows_run_backwards_is_refused(tmp_path):
    def change(document, members):
        members[fields(document, "scipy.csr_array")["starts"]["array"]] = as_npy(np.array([0, 1, 3, 0]))

    hb.graphical.Ising([(0, 1), (1, 2)]).sample(2000, rng=1).save(tmp_path / "field.hb")
    rewrite(tmp_path / "field.hb", change)
    with pytest.raises(ValueError, match="rows of a matrix do not fit"):
        hb.load(tmp_path / "field.hb")
