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


def written(rows, separator=" "):
    return "".join(separator.join(row) + "\n" for row in rows)


@pytest.mark.parametrize("separator", [",", "\t", " "])
def test_comments_may_stand_anywhere(read, separator):
    first, rest = written(ROWS[:2], separator), written(ROWS[2:], separator)
    assert (
        read(f"# from the herd book; by hand, in 2024\n{first}  # a b\n#9{separator}0{separator}0\n{rest}#") == EXPECTED
    )
    assert read(f"{first[:-1]} # bought in, it seems\n{rest}") == EXPECTED
    assert read(f"```text\n{first}{rest}```\n") == EXPECTED
    assert read(f"# of sire and dam\n# sire or dam\n{first}{rest}") == EXPECTED
    swapped = written([[animal, dam, sire] for animal, sire, dam in ROWS], separator)
    for heading in "#" + separator.join(["id", "dam", "sire"]), "# Columns: id, dam, sire\n# ---":
        assert read(f"# export\n{heading}\n{swapped}") == EXPECTED


def test_a_hash_may_be_part_of_an_id(read):
    assert read("id,sire,dam\n#1,0,0\n# a note\n#2,#1,0\n") == [["#1", "", ""], ["#2", "#1", ""]]
    assert read("Tag #,Sire #,Dam #\nb,0,Lot # 5\n") == [["b", "", "Lot # 5"], ["Lot # 5", "", ""]]
    with pytest.raises(ValueError, match="spreadsheet"):
        read("id,sire,dam\n1,0,0\n#REF!,1,0\n")
    with pytest.raises(ValueError, match="but for comments"):
        read("# 1 0 0\n")


@pytest.mark.parametrize("separator", [" ", "\t", ","])
@pytest.mark.parametrize("quote", ['"', ""])
def test_row_names_from_r_are_no_ids(read, separator, quote):
    def by_r(*rows):
        return written([[f"{quote}{field}{quote}" for field in row] for row in rows], separator)

    for names in ["1", "2", "3", "4"], ["12", "5", "70", "8"], [row[0] for row in ROWS]:
        rows = [[name, *row] for name, row in zip(names, ROWS, strict=True)]
        assert read(by_r(["id", "sire", "dam"], *rows)) == EXPECTED
    numbered = [[str(k + 1), *row] for k, row in enumerate(ROWS)]
    assert read(by_r(*numbered)) == EXPECTED  # col.names = FALSE
    assert read(by_r(["Tier", "Vater", "Mutter"], *numbered), columns=("Tier", "Vater", "Mutter")) == EXPECTED
    assert read(by_r(["id", "sire", "dam"], *numbered), columns=(0, 1, 2)) == EXPECTED
    assert read(by_r(["sire", "dam"], *ROWS)) == EXPECTED
    if separator == ",":  # write.csv
        assert read(by_r(["", "sire", "dam"], *ROWS)) == EXPECTED
        assert read(by_r(["", "id", "dam"], ["1", "b", "a"])) == [["b", "", "a"], ["a", "", ""]]


def test_a_last_column_without_a_name_does_not_shift_the_others(read):
    assert read("id,sire,dam\n" + written([[*row, ""] for row in ROWS], ",")) == EXPECTED
    with pytest.raises(ValueError, match="4 fields, not 3"):
        read("id sire dam\n" + written([[*row, "1990"] for row in ROWS]))


@pytest.mark.parametrize(
    "header",
    [
        "Accession,Female_Parent,Male_Parent,Cross_Type",
        "progeny name,female parent accession,male parent accession,type",
        "Genotype,Seed parent,Pollen parent,Year",
        "Line,Mother,Father,Name",
        "id,dam,sire,line",
        "id,dam,sire,sire_name",
    ],
)
def test_plant_breeders_headers(read, header):
    assert read(header + "\n" + written([[animal, dam, sire, "x"] for animal, sire, dam in ROWS], ",")) == EXPECTED


@pytest.mark.parametrize(
    ("name", "heading"), [("people.fam", ""), ("people.txt", ""), ("people.psam", "#FID IID PAT MAT SEX PHENO1\n")]
)
def test_plink_files(tmp_path, name, heading):
    def read(*rows):
        (tmp_path / name).write_text(heading + "".join(f"{row} 1 -9\n" for row in rows))
        return hb.Pedigree.read(tmp_path / name).to_frame().fillna("").to_numpy().tolist()

    trio = [["a", "", ""], ["b", "", ""], ["c", "a", "b"]]
    for families in "FFF", "123", "abc", "000":
        assert read(*map(" ".join, zip(families, ["a 0 0", "b 0 0", "c a b"], strict=True))) == trio
    assert read("F a 0 0", "G b 0 0") == trio[:2]
    assert read("F 1 0 0", "F 3 1 2", "G 1 0 0", "G 3 1 0") == [
        ["F_1", "", ""],
        ["F_3", "F_1", "F_2"],
        ["G_1", "", ""],
        ["G_3", "G_1", ""],
        ["F_2", "", ""],
    ]


def test_further_columns_do_not_make_a_plink_file(read):
    assert read(written([[*row, "1990", "1", "3.5"] for row in ROWS])) == EXPECTED
    rows = [["1", "11", "21"], ["2", "12", "22"], ["3", "1", "2"]]
    assert read(written([[*row, "1", "1", "2"] for row in rows]))[:3] == rows


@pytest.mark.parametrize("code", ["0", "00", "NA", ".", "*", "-", ""])
def test_unknown_parents_in_a_file_are_never_animals(read, code):
    text = f"id,dam,sire\n1,{code},{code}\n2,1,{code}\n"
    assert read(text) == read(text.replace(",", "\t")) == [["1", "", ""], ["2", "", "1"]]


def test_a_long_run_of_spaces_is_one_separator(read):
    assert read("1" + " " * 10**5 + "0 0 # first\n") == [["1", "", ""]]
