import pytest

import hbcore as hb

LONG = "8400031234567890123"
ROWS = [["02003", "0", "0"], ["2003", "NA", "."], [LONG, "02003", "2003"], ["7", LONG, "55"]]
EXPECTED = [["02003", "", ""], ["2003", "", ""], [LONG, "02003", "2003"], ["7", LONG, "55"], ["55", "", ""]]


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "ped").write_bytes(text.encode(options.get("encoding", "utf-8")))
        return hb.Pedigree.read(tmp_path / "ped", **options).to_frame().fillna("").to_numpy().tolist()

    return read


@pytest.mark.parametrize("separator", [",", ";", "\t", " ", "   ", ", ", "|"])
@pytest.mark.parametrize("title", ["", "Holstein herd book, spring 2024\n\n", "# export\n"])
@pytest.mark.parametrize("header", [[], [["Animal_ID", "Sire", "Dam"]]])
def test_layouts_give_one_pedigree(read, separator, title, header):
    text = title + "\n".join(separator.join(row) for row in header + ROWS)
    assert read(text) == EXPECTED
    assert read("\ufeff" + text.replace("\n", "\r\n \r\n") + "\r\n,,\r\n") == EXPECTED


def test_columns_are_taken_by_name(read):
    body = "".join(f'"{dam}",1990,"{animal}","{sire}"\n' for animal, sire, dam in ROWS)
    assert read("Herd book,,,\ndam,born,id,sire\n" + body) == EXPECTED
    assert read("Mère,né,bête,père\n" + body, columns=("bête", "père", "Mère"), encoding="cp1252") == EXPECTED
    assert read(body, columns=(2, 3, 0)) == EXPECTED
    assert read("id,dam\nb,a\n") == [["b", "", "a"], ["a", "", ""]]


def test_parents_saved_as_floats_and_repeated_headers(read):
    text = "id,sire,dam\n1,,0.0\nid,sire,dam\n2,1.0,3.0\n"
    assert read(text) == [["1", "", ""], ["2", "1", "3"], ["3", "", ""]]
    assert read("id,sire,dam\n1.0,,0.0\n2.0,1.0,3.0\n") == read(text)


def test_a_first_row_of_names_is_an_animal_if_they_recur(read):
    assert read("Bess,Duke,Rose\nRose,,\n")[0] == ["Bess", "Duke", "Rose"]
    assert read("calf,bull,mum\nmum,0,0\n")[0] == ["calf", "bull", "mum"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("id,sire,dam\n", "no animals"),
        ("1\n2\n", "one column"),
        ("1,0\n2,1\n", "two columns"),
        ("Tier,Mutter,Vater\n1,0,0\n2,1,0\n", "line 1 .* header=False"),
        ("Herd book 2024\n1 0 0\n2 1 0\n", "line 1 .* title"),
        ("1 0 0\n\n2 1\n3 1 2\n", "line 3 .* 2 fields, not 3"),
        ("1 0\n2 1 0\n3 1 2\n", "line 1 .* 2 fields, not 3"),
        ('1,0,0\n2,1,"0\n3,1,2\n', "line 2 .* unclosed quote"),
        ("id,sire,dam\n3,1,2\n\n3,2,1\n", "lines 2 and 4"),
        ("id,sire,dam\n1,0,0\nTotal,,\n", "line 3 .* total"),
        ("id,sire,dam\n1,#REF!,0\n", "spreadsheet .*#REF!"),
        ("id,sire,dam\n,1,2\n", "line 2"),
        ("sire,dam,born\n1,2,1990\n", "cannot tell the animal"),
        ("id,sire,dam\nBess\0,0,0\nRose,0,Bess\n", "line 2 .* NUL"),
        ("\u2028\n1 0 0\n2 1\n3 1 2\n", "line 3 .* 2 fields"),
    ],
)
def test_doubtful_files_are_refused_with_the_cause(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_words_among_numbered_animals_are_pointed_out(read):
    with pytest.warns(UserWarning, match="'onbekend' are not"):
        read("id,sire,dam\n1,onbekend,0\n")
    assert read("id,sire,dam\n1,onbekend,999\n", unknown=["onbekend", 999]) == [["1", "", ""]]


def test_leading_zeros_keep_a_parent_distinct(read):
    assert read("id,sire,dam\n007,0,0\n8,7,0\n") == [["007", "", ""], ["8", "7", ""], ["7", "", ""]]
    assert read("id,sire,dam\n7,0,0\n8,007,0\n") == [["7", "", ""], ["8", "007", ""], ["007", "", ""]]
