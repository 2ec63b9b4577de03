import numpy as np
import pytest
from bed_reader import to_bed
from numpy.testing import assert_allclose

import hbcore as hb
from tests.oracles.relations import vanraden

read_plink = hb.GenomicRelationship.read_plink
N, EACH = 40, 12  # animals, and markers on a chromosome
SEXES = 1 + np.arange(N) % 2


def numbered(last, *others):
    return [*map(str, range(1, last + 1)), *others]


def write(path, chromosomes, single=(), sexes=SEXES):
    """Males have one copy of the chromosomes in `single`, which PLINK writes as two alike."""
    rng, labels = np.random.default_rng(0), np.repeat(chromosomes, EACH)
    calls = rng.binomial(2, 0.4, (N, len(labels))).astype(float)
    calls = np.where((SEXES[:, None] == 1) & np.isin(labels, single), 2 * rng.binomial(1, 0.4, calls.shape), calls)
    to_bed(path, calls, {"chromosome": labels, "sex": sexes})
    return calls


@pytest.mark.parametrize(
    ("chromosomes", "single", "sexes", "n_autosomes"),
    [
        pytest.param(numbered(3, "X", "Y", "MT"), [], SEXES, 3, id="names"),
        pytest.param(["0", "chr1", "scaffold7", "chrZ", "chrW"], [], SEXES, 3, id="a bird"),
        pytest.param(numbered(22, "23"), [], 0 * SEXES, 22, id="people of unknown sex"),
        pytest.param(numbered(22, "23", "24", "25", "26"), ["23", "24"], SEXES, 22, id="people"),
        pytest.param(numbered(18, "23", "24"), [], SEXES, 18, id="pigs with the default codes"),
        pytest.param(["chrI", "chrIX", "chrX", "chrXI", "chrM"], [], SEXES, 4, id="yeast"),
        pytest.param(numbered(29), [], SEXES, 29, id="cattle"),
        pytest.param(numbered(30), ["30"], SEXES, 29, id="cattle with X"),
        pytest.param(numbered(26), [], 0 * SEXES, 26, id="sheep"),
        pytest.param(numbered(23), [], SEXES, 23, id="23 autosomes"),
        pytest.param(numbered(24, "X"), [], SEXES, 24, id="buffalo"),
    ],
)
def test_autosomes_are_the_default(tmp_path, chromosomes, single, sexes, n_autosomes):
    calls = write(tmp_path / "herd.bed", chromosomes, single, sexes)
    assert_allclose(read_plink(tmp_path / "herd").to_frame(), vanraden(calls[:, : EACH * n_autosomes])[0], atol=1e-12)


def test_chromosomes_may_be_chosen(tmp_path):
    path = tmp_path / "herd.bed"
    calls, p = write(path, ["X", "1", "2"]), np.linspace(0.2, 0.8, 3 * EACH)
    for chosen, kept in ("all", slice(None)), ("X", slice(EACH)), ([1, 2], slice(EACH, None)):
        for frequencies in p, p[kept]:
            relation = read_plink(path, chromosomes=chosen, frequencies=frequencies)
            assert_allclose(relation.to_frame(), vanraden(calls[:, kept], p[kept])[0], atol=1e-12)
    with pytest.raises(ValueError, match="no chromosome 7, only 1, 2, X"):
        read_plink(path, chromosomes=[7])
    write(path, ["X"])
    with pytest.raises(ValueError, match='chromosomes="all"'):
        read_plink(path)


def test_the_other_files_are_those_beside_a_link(tmp_path, monkeypatch):
    calls = np.float32([[0, 1], [1, 2], [2, 0]])
    for name, ids in ("theirs", list("xyz")), ("ours", list("abc")):
        to_bed(tmp_path / f"{name}.bed", calls, {"iid": ids})
    (tmp_path / "ours.bed").unlink()
    (tmp_path / "ours.bed").symlink_to(tmp_path / "theirs.bed")
    monkeypatch.chdir(tmp_path)
    relation = read_plink("ours.bed")
    monkeypatch.chdir(tmp_path.parent)
    assert relation.ids.tolist() == list("abc")
    assert_allclose(vanraden(calls)[1] @ relation.marker_effects([-1, 0, 1]), [-1, 0, 1], atol=1e-6)
    (tmp_path / "ours.fam").unlink()
    with pytest.raises(FileNotFoundError, match=r"ours\.fam"):
        read_plink(tmp_path / "ours")


def test_ids_repeated_across_families_match_the_pedigree(tmp_path):
    people = {"fid": list("FFGG"), "iid": list("1212"), "father": list("0101")}
    to_bed(tmp_path / "people.bed", np.float32([[0, 1], [1, 2], [2, 0], [1, 0]]), people)
    ids = ["F_1", "F_2", "G_1", "G_2"]
    assert read_plink(tmp_path / "people").ids.tolist() == hb.Pedigree.read(tmp_path / "people.fam").ids.tolist() == ids
