"""Parents without a row: those that are no animals are refused, and the others become founders."""

import unicodedata

import numpy as np
import pandas as pd
import pytest

import hbcore as hb

COWS = np.arange(600) + 1


@pytest.fixture(params=["columns", "table", "file"])
def make(request, tmp_path):
    def make(ids, sires, dams, **options):
        table = pd.DataFrame({"id": ids, "sire": sires, "dam": dams})
        if request.param == "file":
            table.to_csv(tmp_path / "herd.csv", index=False)
            return hb.Pedigree.read(tmp_path / "herd.csv", **options)
        return hb.Pedigree(table, **options) if request.param == "table" else hb.Pedigree(ids, sires, dams, **options)

    return make


@pytest.mark.parametrize(
    "slip", ["BIG ZOÉ", "Big Zoe", "Big Zoé.", "Big Zoé*", "Big  Zoé", "\uff22ig Zoé", "Big Zoé\u200b"]
)
def test_another_spelling_of_an_animal_is_refused(make, slip):
    with pytest.raises(ValueError, match=r"and 'Big Zoé'.*give each a row"):
        make(["Big Zoé", "Bo"], ["0", "0"], ["0", slip])
    with pytest.raises(ValueError, match="only in case, accents or marks"):
        make(["Al", "Bo"], ["0", "0"], ["Big Zoé", slip])
    with pytest.raises(ValueError, match="only in case, accents or marks"):
        make(["Big Zoé"], ["0"], ["0"]).with_founders([slip])
    assert len(make(["Big Zoé", "Bo", slip], ["0"] * 3, ["0", slip, "0"])) == 3


def test_an_accent_may_be_stored_apart_from_its_letter(make):
    apart = [unicodedata.normalize("NFD", name) for name in ("Zoé", "René")]
    frame = make(["Zoé", "Al", "Bo", "Cy"], ["0", "René", apart[1], "Max"], ["0", apart[0], "Zoé", "0"]).to_frame()
    assert frame.id.tolist() == ["Zoé", "Al", "Bo", "Cy", "René", "Max"]
    assert frame.iloc[1:4, 1:].fillna("").to_numpy().tolist() == [["René", "Zoé"], ["René", "Zoé"], ["Max", ""]]


@pytest.mark.parametrize("slip", ["1,103", "1.103", "1\xa0103", "1103?"])
def test_a_number_with_marks_is_no_new_animal(make, slip):
    with pytest.raises(ValueError, match="and '1103'"):
        make(["1103", "1104"], ["0", slip], ["0", "0"])


@pytest.mark.parametrize("code", ["Na", "N/a", "???", "(unknown)", "\uff10", "UPG1", "group_12"])
def test_other_words_for_unknown_are_no_animals(make, code):
    with pytest.raises(ValueError, match="list them in unknown="):
        make(["a", "b"], [code, code], ["0", "0"])
    assert len(make(["a", "b"], [code, code], ["0", "0"], unknown=code)) == 2


def two_generations(sires, dams):
    """400 founders with these parents, and 200 of their offspring."""
    return COWS, np.r_[np.resize(sires, 400), COWS[:200]], np.r_[np.resize(dams, 400), COWS[200:400]]


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(
    ("sires", "dams"),
    [([601], [602]), ([9001, 9002], [9003, 9004]), (range(601, 617), range(617, 633)), ([601], [0]), ([0, 9999], [0])],
)
def test_group_codes_are_refused_with_both_ways_out(make, sires, dams, padded):
    def spelled(numbers):
        return [f"{number:05}" for number in numbers] if padded else numbers

    columns, codes = two_generations(sires, dams), sorted({*sires, *dams} - {0})
    with pytest.raises(ValueError, match=rf"{codes[-1]}.*unknown=.*give each a row"):
        make(*map(spelled, columns))
    assert make(*map(spelled, columns), unknown=spelled(codes)).inbreeding.max() == 0
    rows = [np.r_[columns[0], codes], *(np.pad(parents, (0, len(codes))) for parents in columns[1:])]
    assert len(make(*map(spelled, rows))) == 600 + len(codes)


@pytest.mark.parametrize(
    ("sires", "dams"),
    [
        pytest.param(601 + COWS % 3, 0 * COWS, id="sires alone, numbered next"),
        pytest.param(9001 + COWS % 3, np.maximum(COWS - 200, 0), id="cows of a herd, by bought semen"),
        pytest.param(601 + COWS % 3, 701 + COWS // 2, id="no parent has a row"),
        pytest.param(601 + COWS % 3, 701 + COWS // 30, id="large litters"),
        pytest.param(np.where(COWS > 500, 1, 9001), np.where(COWS > 200, COWS - 199, 700 + COWS), id="a home bull"),
        pytest.param(990 + COWS % 10, 0 * COWS, id="a sire numbered 999"),
    ],
)
def test_popular_sires_need_no_row(make, sires, dams):
    assert len(make(COWS, sires, dams)) == len({*COWS, *sires, *dams} - {0})


def test_the_parents_of_a_cross_need_no_row(make):
    assert make(COWS + 2, np.full(600, 1), np.full(600, 2)).relationship([3, 4]).iloc[0, 1] == 0.5
    assert len(make([f"RIL{k}" for k in COWS], ["B73"] * 600, ["Mo17"] * 600)) == 602
