"""Whatever a well-formed file holds, loading refuses it with a ValueError or gives a result that harms nothing."""

from contextlib import suppress

import numpy as np
import pytest

import hbcore as hb
from tests.storage.format_1.write import FOLDER, FUNCTIONS, figures
from tests.storage.mutations import mutated, read_members, write_members
from tests.storage.results import DEAR, answers

pytestmark = pytest.mark.filterwarnings("ignore")
FILES = sorted(path for path in FOLDER.parent.glob("format_*/*.hb") if path.stem != "parts")


@pytest.mark.parametrize(("count", "thorough"), [(8, False), pytest.param(60, True, marks=pytest.mark.slow)])
def test_no_kernel_crashes(count, thorough, tmp_path):
    """A method may fail as NumPy does on arrays that do not fit. A crash or a hang ends the test run."""
    rng, refused, path = np.random.default_rng(count), 0, tmp_path / "changed.hb"
    for file in FILES:
        contents = read_members(file)
        for _ in range(count):
            write_members(path, *mutated(*contents, rng)[:2])
            try:
                result = hb.load(path, functions=FUNCTIONS.get(file.stem))
            except ValueError:
                refused += 1
                continue
            with suppress(ValueError, TypeError, LookupError, AttributeError, ArithmeticError):
                answers(result, DEAR) if thorough else figures(result)
                if isinstance(result, hb.Posterior) and max(result.settings["thin"], result.settings["warmup"]) < 1000:
                    result.extend(1)
    assert 0.4 < refused / (count * len(FILES)) < 1
