import numpy as np
import pytest

from hbcore._checks import as_choice, as_flag, as_generator, as_integer, as_real, listing


def test_generators_pass_through_and_seeds_repeat():
    generator = np.random.default_rng(3)
    assert as_generator(generator) is generator
    assert as_generator(np.int32(3)).random() == generator.random()
    assert as_generator(None).random() != as_generator(None).random()


def test_a_seed_sequence_repeats_and_its_children_differ():
    seed = np.random.SeedSequence(3)
    assert as_generator(seed).random() == as_generator(seed).random() == as_generator(3).random()
    assert len({as_generator(child).random() for child in seed.spawn(3)}) == 3


@pytest.mark.parametrize("rng", [1.0, "1", True, [1], np.random.RandomState(1)])
def test_other_kinds_of_rng_are_refused(rng):
    with pytest.raises(TypeError, match="rng must be"):
        as_generator(rng)


def test_good_values_come_back_in_plain_types():
    assert type(as_integer("n", np.uint8(2), minimum=2, maximum=2)) is int
    assert type(as_real("p", np.float32(0.5), above=0, below=1)) is float
    assert as_flag("f", np.True_) is True
    assert as_choice("method", "ml", ["reml", "ml"]) == "ml"


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: as_generator(-1), ValueError, "rng must be at least 0"),
        (lambda: as_integer("n", 2.0), TypeError, "n must be an integer, not float"),
        (lambda: as_integer("n", True), TypeError, "not bool"),
        (lambda: as_integer("n", 1001, maximum=1000), ValueError, "at most 1,000, not 1,001"),
        (lambda: as_real("p", 1, above=0, below=1), ValueError, "above 0 and below 1, not 1"),
        (lambda: as_real("p", np.nan), ValueError, "finite number, not nan"),
        (lambda: as_real("p", "1"), TypeError, "p must be a number"),
        (lambda: as_flag("f", "no"), TypeError, "f must be True or False"),
        (lambda: as_choice("method", "REML", ["reml", "ml"]), ValueError, "did you mean 'reml'"),
    ],
)
def test_errors_name_the_argument(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_listing_counts_what_it_leaves_out():
    assert listing("abc", limit=3) == "a, b, c"
    assert listing("abcde", limit=2) == "a, b and 3 more"
