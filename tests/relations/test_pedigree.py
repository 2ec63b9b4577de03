import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import hbcore as hb
from hbcore.relations import resolve
from tests.oracles.relations import random_parents, tabular


@pytest.mark.parametrize("seed", range(12))
def test_shuffled_pedigrees_match_the_tabular_method(seed):
    rng = np.random.default_rng(seed)
    n = 150
    sires, dams = random_parents(rng, n, window=[4, 30, 100][seed % 3])
    order = rng.permutation(n)
    names = np.append(rng.permutation(n) * [1, 10**12][seed % 2] + 1, 0)
    names = names.astype(str) if seed % 4 == 0 else names
    pedigree = hb.Pedigree(names[order], names[sires[order]], names[dams[order]])
    a = tabular(sires, dams)[np.ix_(order, order)]
    assert pedigree.ids.tolist() == names[order].astype(str).tolist()
    assert_allclose(pedigree.inbreeding, a.diagonal() - 1, atol=1e-14)
    assert_allclose(pedigree.inverse() @ a, np.eye(n), atol=1e-9)
    x = rng.normal(size=(n, 3))
    assert_allclose(pedigree.dot(x), a @ x, atol=1e-12)
    assert_allclose(pedigree.dot(x[:, 0]), a @ x[:, 0], atol=1e-12)
    some = rng.choice(n, 40, replace=False)
    ids = names[order][some]
    assert_allclose(pedigree.dot(pd.Series(x[some, 0], ids)), a[:, some] @ x[some, 0], atol=1e-12)
    assert_allclose(pedigree.relationship(ids), a[np.ix_(some, some)], atol=1e-14)
    assert_allclose(pedigree.prune(ids).relationship(ids), a[np.ix_(some, some)], atol=1e-14)

    structure = pickle.loads(pickle.dumps(resolve(pedigree, pd.Index(ids), name="animal")))
    assert structure.places.tolist() == some.tolist()
    assert structure.loadings is None
    assert structure.precision.has_canonical_format
    assert (structure.precision != structure.precision.T).nnz == 0
    assert_allclose((structure.root.T @ structure.root) @ a, np.eye(n), atol=1e-9)
    assert_allclose(structure.log_determinant, -np.linalg.slogdet(a)[1])
    assert_allclose(structure.diagonal, a.diagonal())


def test_inbreeding_of_many_parents_inverts_the_precision():
    from scipy.sparse.linalg import spsolve_triangular

    n, rng = 20_000, np.random.default_rng(0)
    sires, dams = random_parents(rng, n, known=0.97, window=700)
    pedigree = hb.Pedigree(np.arange(n) + 1, sires + 1, dams + 1)
    some = rng.choice(n, 30, replace=False)
    units = np.zeros((n, 30))
    units[some, np.arange(30)] = 1
    rows = spsolve_triangular(resolve(pedigree, [1], name="g").root.T.tocsr(), units, lower=False)
    assert_allclose(1 + pedigree.inbreeding.iloc[some], (rows**2).sum(axis=0), rtol=1e-12)


def test_selfing_dams_only_and_parents_without_a_row():
    assert hb.Pedigree([2, 3, 4], [1, 2, 3], [1, 2, 3]).inbreeding.to_dict() == {
        "2": 0.5,
        "3": 0.75,
        "4": 0.875,
        "1": 0,
    }
    for pedigree in (hb.Pedigree(["b"], None, ["a"]), hb.Pedigree({"id": ["b"], "dam": ["a"]})):
        assert pedigree.relationship().loc["a", "b"] == 0.5
    line = hb.Pedigree(np.arange(1, 70), np.arange(69), np.arange(69))
    with pytest.raises(ValueError, match="completely inbred"):
        line.inverse()


@pytest.mark.parametrize("code", ["0", "00", "NA", ".", "*", "-", "", " ", None, np.nan, 0])
def test_unknown_parents_are_never_animals(code):
    pedigree = hb.Pedigree(["a", "b", "c"], [code, code, "a"], [code] * 3)
    assert pedigree.relationship().to_numpy().tolist() == [[1, 0, 0.5], [0, 1, 0], [0.5, 0, 1]]


@pytest.mark.parametrize("make", [dict, pl.DataFrame, pa.table, lambda data: pd.DataFrame(data, dtype="Int64")])
def test_tables_are_read_by_name_and_keep_long_ids(make):
    a, b = 9_000_000_000_000_000_001, 9_000_000_000_000_000_002
    frame = hb.Pedigree(make({"Dam": [None, a], "animal_id": [a, b], "sire": [None, 7]})).to_frame()
    assert frame.fillna("").to_numpy().tolist() == [[str(a), "", ""], [str(b), "7", str(a)], ["7", "", ""]]


def test_numbers_match_text_unless_that_is_ambiguous():
    pedigree = hb.Pedigree(["02003", "2003", "007", "8", "1e1"], None, ["0"] * 5)
    for levels in ([8, 7], [8.0, 7.0], ["8", "007"], pd.CategoricalIndex([8, 7])):
        assert resolve(pedigree, pd.Index(levels), name="cow").places.tolist() == [3, 2]
    assert resolve(pedigree, ["2003", "02003"], name="cow").places.tolist() == [1, 0]
    with pytest.raises(ValueError, match=r"2003 is ambiguous.*'02003', '2003'"):
        resolve(pedigree, [2003], name="cow")
    with pytest.raises(ValueError, match=r"'cow' has 2 ids that the pedigree lacks \(10, 11\).*with_founders"):
        resolve(pedigree, [8, 10, 11], name="cow")
    structure = resolve(pedigree.with_founders([8, 10, 11, 10, None]), [11, 8], name="cow")
    assert structure.places.tolist() == [6, 3]
    assert structure.locate([10, 99, None], "cow").tolist() == [5, -1, -1]


def test_pruning_keeps_the_stated_generations():
    pedigree = hb.Pedigree([1, 2, 3, 4, 5], [0, 1, 2, 3, 1], None)
    assert pedigree.prune([4]).generation.to_dict() == {"1": 0, "2": 1, "3": 2, "4": 3}
    assert pedigree.prune([4], generations=1).generation.to_dict() == {"3": 0, "4": 1}


def test_repeated_rows_and_stated_codes():
    assert hb.Pedigree([1, 2, 2], [-9, 1, 1], [-9] * 3, unknown=-9).generation.to_dict() == {"1": 0, "2": 1}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([9, 1, 2, 3], [1, 2, 3, 1], None), "1 is its own ancestor: each of 1, 2, 3, 1 "),
        (([1], [0], [1]), "each of 1, 1 "),
        (([1, 2, 3, 3], [0, 0, 1, 2], None), "3 has different parents in rows 2 and 3"),
        (([0, 1], [None, 0], None), "row 0 is 0, which means unknown"),
        (([1, 2], [-1, 1], None), "unknown="),
        (([1, 2], [0], None), "sires has 1 values"),
        (([1.5], [0], None), "whole numbers"),
        (([1e18], [0], None), "lose digits"),
        ((["8.4E+14"], [0], None), "rounded"),
        (([], [], []), "no animals"),
        (({"id": [1], "sire": [0], "mere": [0]},), "columns="),
    ],
)
def test_bad_pedigrees_are_explained(arguments, message):
    with pytest.raises(ValueError, match=message):
        hb.Pedigree(*arguments)


def test_series_are_joined_by_their_index():
    table = pd.DataFrame({"id": [1, 2, 3], "sire": [0, 0, 1], "dam": [0, 1, 2]}, index=[7, 8, 9])
    want, columns = hb.Pedigree(table).to_frame(), {"id": table.id, "sire": table.sire[::-1], "dam": table.dam}
    assert hb.Pedigree(*columns.values()).to_frame().equals(want)
    assert hb.Pedigree(columns).to_frame().equals(want)
    with pytest.raises(ValueError, match="index of 'sires' lacks 7"):
        hb.Pedigree(table.id, table.sire.reset_index(drop=True), table.dam)


def test_a_table_of_plink_families():
    table = {"FID": [1, 1, 2, 2], "IID": [1, 2, 1, 2], "PAT": [0, 1, 0, 0], "MAT": [0] * 4}
    assert hb.Pedigree(table).generation.to_dict() == {"1_1": 0, "1_2": 1, "2_1": 0, "2_2": 0}
    with pytest.raises(ValueError, match="still do"):
        hb.Pedigree(table | {"FID": ["a", "a_b", "a", "c"], "IID": ["b_c", "c", "d", "d"]})


def two_generations(unknown, write=str):
    """Six founders, and a cross of each pair of neighbours."""
    parents = [[unknown] * 6 + [write(i) for i in range(first, first + 5)] for first in (1, 2)]
    return [f"{i:03}" for i in range(1, 12)], *parents


@pytest.mark.parametrize("word", ["Founder", "inconnu", "x"])
def test_any_word_for_both_parents_of_the_founders_is_refused_until_listed(word):
    columns = two_generations(word, "{:03}".format)
    with pytest.raises(ValueError, match=f"'{word}' has no row, and is both parents of 6"):
        hb.Pedigree(*columns)
    assert hb.Pedigree(*columns, unknown=[word]).inbreeding.max() == 0


def test_parents_that_lost_their_leading_zeros_are_refused():
    with pytest.raises(ValueError, match="only in leading zeros: '1' and '001'"):
        hb.Pedigree(*two_generations("0"))
