"""Damaged formulas and pedigree files give a result or a clear error. `make calibrate` tries many more."""

import random
import re

import numpy as np
import pytest

import hbcore as hb
from hbcore.formula import build_design
from hbcore.formula.functions import FUNCTIONS, LEARNERS
from hbcore.formula.syntax import parse_formula
from tests.oracles.refusals import refused_clearly

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 20))]

RNG, ROWS = np.random.default_rng(0), np.arange(36)
TABLE = {
    "y": RNG.normal(size=36),
    "x": RNG.normal(size=36),
    "k": RNG.integers(4, size=36),
    "f": np.array(list("pqr"))[ROWS % 3],
    "g": ROWS // 6,
    "my col": np.where(ROWS % 7, ROWS, np.nan),
    "day": ROWS.astype("M8[D]"),
    "yes": ROWS % 2 == 0,
}
FORMULAS = [
    "y ~ x * f + (1 + x | g) + (1 | g:f)",
    "log(abs(y) + 1, base=2) ~ 0 + poly(x, 2, raw=TRUE) + (f || g) + offset(k / 2)",
    "cbind(y, x) ~ (f + k + yes)^2 - f:k + (1 | g/f)",
    "y ~ bs(x, df=5, degree=2) + ns(`my col`, knots=c(9, 20), Boundary.knots=c(0, 40)) + scale(day)",
    "y ~ C(f, contr.treatment(3, base=2)) + relevel(factor(k, levels=0:3, labels=c('a', 'b', 'c', 'c')), ref='b')",
    "y ~ ifelse(day > '1970-01-09' & !yes, f, 'z') + I(k %in% c(1, 2)) + round(x %% 2 ^ -1, 1) + I(x - mean(x))",
    "y ~ . - g + (0 + pmin(x, 1) | interaction(g, yes))",
]
TOKEN = re.compile(r"`[^`]*`|'[^']*'|%\w*%|[\w.]+|\S")
WORDS = [word for formula in FORMULAS for word in TOKEN.findall(formula)]
WORDS += [name for name in [*FUNCTIONS, *LEARNERS] if not name.startswith(("np.", "numpy."))]
WORDS += [
    "1e400",
    "1e-400",
    "9" * 19,
    "9" * 400,
    "1L",
    "''",
    "'NaT'",
    '"',
    "`",
    "\0",
    "\n",
    "é",
    "٣",
    "²",
    "\ud800",
    "==",
]


def damaged(items, spares, chance):
    """After a few replacements, insertions, deletions and repeats."""
    items = list(items)
    for _ in range(chance.choice([1, 1, 2, 4])):
        start = chance.randrange(len(items) + 1)
        stop = start + chance.choice([0, 1, 1, 1, 2, 5])
        items[start:stop] = chance.choice([[], 2 * items[start:stop], *3 * [[chance.choice(spares)]]])
    return items


def kind_of(word):
    return (
        "function"
        if word in FUNCTIONS or word in LEARNERS
        else "value"
        if re.match(r"[\w'`]", word)
        else word in "(),~="
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_formulas(seed):
    chance, fitted = random.Random(seed), 0
    alike = {kind: [word for word in WORDS if kind_of(word) == kind] for kind in map(kind_of, WORDS)}
    for trial in range(600):
        words = TOKEN.findall(chance.choice(FORMULAS))
        if trial % 2:
            words = damaged(words, WORDS, chance)
        else:  # more often still a formula
            for place in chance.sample(range(len(words)), 2):
                words[place] = words[place] if words[place] in "(),~=" else chance.choice(alike[kind_of(words[place])])
        formula = " ".join(words).replace("| |", "||")
        with refused_clearly(formula):
            sides = parse_formula(formula)
            assert parse_formula("{} ~ {}".format(*sides)) == sides
            design = build_design(formula, TABLE)
            assert np.isfinite(design.X).all()
            assert np.isfinite(design.y).all()
            if design.y.ndim == 1 and sum(factor.Z.shape[1] for factor in design.factors) < 6:
                fit = hb.MixedModel(formula, TABLE).fit()
                assert np.isfinite(fit.predict(TABLE)[1:7]).any()
                assert str(fit)
                fitted += 1
    assert fitted > 20


@pytest.mark.parametrize(
    "right",
    [
        pytest.param("c(" + ", ".join(["c(1:100000)"] * 3_000) + ")", id="constants"),
        pytest.param("I(" + " + ".join(["(k %in% 1:100000)"] * 2_000) + ")", id="ranges"),
        pytest.param(" + ".join(f"bs(x + {k}, df=1000)" for k in range(1_500)), id="splines"),
        pytest.param("(" * 200_000, id="parentheses"),
        pytest.param("abs(" * 100_000, id="calls"),
        pytest.param("-" * 400_000 + "x", id="signs"),
        pytest.param("x" + " " * 400_000 + "$", id="spaces"),
        pytest.param("9" * 400_000, id="digits"),
        pytest.param("`" + "x" * 400_000, id="backtick"),
        pytest.param("x" * 400_000, id="name"),
        pytest.param("x" * 400_000 + "(x)", id="function"),
    ],
)
def test_a_huge_formula_is_refused_briefly(right):
    with pytest.raises(ValueError, match=r"(?s)^(?=.*(nested|cannot read|on the way)).{1,600}$"):
        build_design(f"y ~ {right}", TABLE)


PEDIGREES = [
    "id,sire,dam\n1,0,0\n2,NA,.\n3,1,2\n4,3,2\n5,3,4\n",
    'Herd book\r\n\r\n"dam";"born";"animal";"sire"\r\n"";1990;"007";""\r\n"Bess";1992;"7";"007"\r\n'
    '"7";1994;"é";"007"\r\n',
    "8400031234567890123 0 0\n2   8400031234567890123 0\n3\t2\t2\n",
    "id\tdam\nb\ta\nc\tb\n",
]
MARKS = [
    *',;|\t "\n\r\0#.-*0\\\xa0\x0c\x1a\x85\u2028\ufeff٣²',
    "id",
    "sire",
    "dam",
    "1.0",
    "-1",
    "1e+9",
    "9" * 30,
    "total",
]


@pytest.mark.parametrize("seed", SEEDS)
def test_pedigree_files(seed, tmp_path):
    chance, path, read = random.Random(seed), tmp_path / "pedigree", 0
    for _ in range(300):
        pieces = re.findall(r"(?s)\w+|.", chance.choice(PEDIGREES))
        data = "".join(damaged(pieces, MARKS + pieces, chance)).encode()
        path.write_bytes(data[: chance.randrange(len(data) * 8 + 1)])
        options = chance.choice(
            [
                *4 * [{}],
                {"header": True},
                {"header": False},
                {"separator": chance.choice(",; ")},
                {"columns": (0, 1, None)},
            ]
        )
        with refused_clearly((path.read_bytes(), options)):
            pedigree = hb.Pedigree.read(path, **options)
            assert pedigree.ids.is_unique
            assert np.allclose(pedigree.inverse() @ pedigree.relationship().to_numpy(), np.eye(len(pedigree)))
            read += 1
    assert read > 50


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("x" * 10**6, id="one field"),
        pytest.param("," * 10**5 + "1\n", id="empty fields"),
        pytest.param("id," * 10**5 + "\n1,2,3\n", id="a wide header"),
        pytest.param(2 * (",".join(map(str, range(30_000))) + "x\n" + "a," * 30_000 + "\n"), id="wide rows"),
        pytest.param('"' + "1,0,0\n" * 10**4, id="an open quote"),
        pytest.param("".join(f"{k + 1},{(k + 1) % 10**5 + 1},0\n" for k in range(10**5)), id="a long loop"),
    ],
)
def test_a_huge_file_is_refused_briefly(text, tmp_path):
    (tmp_path / "pedigree").write_text(text)
    with pytest.raises(ValueError, match=r"(?s)^.{1,900}$"):
        hb.Pedigree.read(tmp_path / "pedigree")
