"""A simulated dairy population with known breeding values."""

from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from .._checks import RngLike, as_generator, as_integer, as_real
from .._runtime import require_memory

if TYPE_CHECKING:
    import pandas as pd

_TRAITS = {"milk": (30.0, 5.0), "fat": (1.2, 0.2)}  # kg a day: the mean, and the standard deviation within a herd
_HERD_SD, _DIET_EFFECT, _LACTATION_EFFECT = 0.5, 0.4, 0.2  # in those standard deviations


@dataclass(frozen=True, eq=False)
class Herd:
    """What `simulate_herd` made: the data that a breeder would have, and the truth behind them."""

    pedigree: Any
    records: Any  # animal, sire, dam, herd, lactation, diet and the traits
    breeding_values: Any  # by id: a column for each trait, and `maternal` if there is such an effect
    truth: dict[str, Any]  # `fixed` effects and `sd` of each random effect, by trait; `marker_effects` with markers
    genotypes: Any  # by id, or None


def simulate_herd(
    n_animals: int = 2000,
    *,
    generations: int = 5,
    overlap: int = 1,
    n_sires: int | None = None,
    n_herds: int | None = None,
    lactations: int = 1,
    heritability: float = 0.3,
    permanent: float | None = None,
    maternal: float = 0.0,
    genetic_correlation: float | None = None,
    residual_correlation: float = 0.0,
    n_markers: int = 0,
    rng: RngLike = None,
) -> Herd:
    """Animals 1, 2, ... in equal generations, mated at random. Even ids are cows, each with `lactations` records.

    Parents come from the last `overlap` generations: any cow, and one of `n_sires` bulls of each. A cow stays in her
    dam's herd. `heritability`, `permanent` (0.1 if records repeat) and `maternal` (genetic, on milk) are shares of the
    variance within a herd. A `genetic_correlation` adds a second trait, fat. With `n_markers`, unlinked markers are
    passed down the pedigree and make up the breeding values.
    """
    import pandas as pd

    from ..relations import Pedigree

    generations = as_integer("generations", generations, minimum=1, maximum=10_000)
    n = as_integer("n_animals", n_animals, minimum=2 * generations, maximum=2**31 - 2)
    bulls = n // generations // 2
    n_sires = as_integer("n_sires", max(int(bulls**0.5), 1) if n_sires is None else n_sires, minimum=1, maximum=bulls)
    n_herds = as_integer("n_herds", max(bulls // 40, 1) if n_herds is None else n_herds, minimum=1, maximum=bulls)
    overlap = as_integer("overlap", overlap, minimum=1)
    lactations = as_integer("lactations", lactations, minimum=1)
    n_markers = as_integer("n_markers", n_markers)
    if permanent is None:
        permanent = 0.1 if lactations > 1 else 0.0
    traits = _Traits(heritability, permanent, maternal, genetic_correlation, residual_correlation)
    size = n * (200 + 60 * lactations + n_markers)
    require_memory(size, f"a herd of {n:,} animals", "simulate fewer animals, lactations or markers")
    random = as_generator(rng)

    bounds = np.append(2 * (np.arange(generations) * (n // 2) // generations), n)  # even, so each starts with a bull
    sires, dams, herds = _mate(bounds, overlap, n_sires, n_herds, random)
    ids = pd.RangeIndex(1, n + 1, name="id")
    pedigree = Pedigree(ids, sires + 1, dams + 1)
    truth, genotypes = {}, None
    if n_markers:
        calls, values, effects = _drop_genes(bounds, sires, dams, n_markers, traits.genetic, random)
        genotypes = pd.DataFrame(calls, ids, copy=False)
        truth["marker_effects"] = pd.DataFrame(effects, columns=traits.genetic_names)
    else:
        values = pedigree._inherit(random.standard_normal((n, len(traits.genetic))) @ traits.genetic.T)
    records = _records(traits, values, sires, dams, herds, n_herds, lactations, random)
    return Herd(pedigree, records, pd.DataFrame(values, ids, traits.genetic_names), truth | traits.truth(), genotypes)


class _Traits:
    """The traits' means and variances. `genetic` and `residual` are roots of covariance matrices."""

    def __init__(
        self,
        heritability: float,
        permanent: float,
        maternal: float,
        genetic_correlation: float | None,
        residual_correlation: float,
    ) -> None:
        shares = {"heritability": heritability, "permanent": permanent, "maternal": maternal}
        if min(as_real(name, share) for name, share in shares.items()) < 0 or sum(shares.values()) >= 1:
            raise ValueError("heritability, permanent and maternal must each be at least 0, and add up to less than 1")
        if genetic_correlation is None and residual_correlation:
            raise ValueError("residual_correlation needs a second trait; give genetic_correlation too")
        k = 1 if genetic_correlation is None else 2
        self.names = list(_TRAITS)[:k]
        self.genetic_names = [*self.names, "maternal"] if maternal else self.names
        self.mean, self.sd = np.array([_TRAITS[name] for name in self.names]).T
        self.permanent, self.maternal = permanent, maternal
        is_milk = np.arange(k) == 0
        self.sds = {
            "animal": self.sd * heritability**0.5,
            "permanent": self.sd * permanent**0.5,
            "herd": _HERD_SD * self.sd,
            "maternal": self.sd * maternal**0.5 * is_milk,
            "Residual": self.sd * np.sqrt(1 - heritability - permanent - maternal * is_milk),
        }
        self.genetic = np.zeros((len(self.genetic_names),) * 2)
        self.genetic[:k, :k] = _root("genetic_correlation", genetic_correlation, self.sds["animal"])
        self.genetic[k:, k:] = self.sds["maternal"][0]
        self.residual = _root("residual_correlation", residual_correlation, self.sds["Residual"])

    def truth(self) -> dict[str, "pd.DataFrame"]:
        import pandas as pd

        fixed = {"Intercept": self.mean, "diet": _DIET_EFFECT * self.sd, "lactation": _LACTATION_EFFECT * self.sd}
        return {"fixed": pd.DataFrame(fixed, self.names).T, "sd": pd.DataFrame(self.sds, self.names).T}


def _records(
    traits: _Traits,
    values: np.ndarray,
    sires: np.ndarray,
    dams: np.ndarray,
    herds: np.ndarray,
    n_herds: int,
    lactations: int,
    random: np.random.Generator,
) -> "pd.DataFrame":
    """A row for each lactation of each cow, given the animals' breeding values."""
    import pandas as pd

    n, k = len(values), len(traits.names)
    cows = np.arange(1, n, 2).repeat(lactations)
    lactation = np.tile(np.arange(1, lactations + 1), n // 2)
    supplement = random.integers(2, size=len(cows))
    standard = _DIET_EFFECT * supplement[:, None] + _LACTATION_EFFECT * lactation[:, None]
    standard = standard + _HERD_SD * random.standard_normal((n_herds, k))[herds[cows]]
    standard += traits.permanent**0.5 * random.standard_normal((n // 2, k)).repeat(lactations, axis=0)
    errors = random.standard_normal((len(cows), k)) @ traits.residual.T
    y = traits.mean + traits.sd * standard + values[cows, :k] + errors
    if traits.maternal:  # a founder's dam is unknown, but she had one
        has_dam = dams[cows] >= 0
        y[has_dam, 0] += values[dams[cows[has_dam]], k]
        n_founders = np.count_nonzero(~has_dam) // lactations
        y[~has_dam, 0] += random.normal(0, traits.genetic[k, k], n_founders).repeat(lactations)
    columns = {
        "animal": cows + 1,
        "sire": pd.arrays.IntegerArray(sires[cows] + 1, sires[cows] < 0),
        "dam": pd.arrays.IntegerArray(dams[cows] + 1, dams[cows] < 0),
        "herd": herds[cows] + 1,
        "lactation": lactation,
        "diet": pd.Categorical.from_codes(supplement, ["control", "supplement"]),
    }
    return pd.DataFrame(columns | dict(zip(traits.names, y.T, strict=True)), copy=False)


def _root(name: str, correlation: float | None, sd: np.ndarray) -> np.ndarray:
    r = as_real(name, 0 if correlation is None else correlation, above=-1, below=1)
    return sd[:, None] * np.array([[1, 0], [r, np.sqrt(1 - r * r)]])[: len(sd), : len(sd)]


def _mate(
    bounds: np.ndarray, overlap: int, n_sires: int, n_herds: int, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each animal's sire, dam and herd, as positions."""
    sires, dams, herds = np.full((3, bounds[-1]), -1)
    herds[: bounds[1]] = np.arange(bounds[1]) // 2 % n_herds
    for generation, (start, stop) in enumerate(pairwise(bounds[1:]), 1):
        oldest, count = max(generation - overlap, 0), stop - start
        first_bulls = bounds[random.integers(oldest, generation, count)]
        sires[start:stop] = first_bulls + 2 * random.integers(n_sires, size=count)
        dams[start:stop] = 2 * random.integers(bounds[oldest] // 2, start // 2, count) + 1
        herds[start:stop] = herds[dams[start:stop]]
    return sires, dams, herds


def _drop_genes(
    bounds: np.ndarray, sires: np.ndarray, dams: np.ndarray, m: int, genetic: np.ndarray, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Calls at m markers, the breeding values that they add up to, and their effects."""
    p, calls = random.uniform(0.05, 0.95, m), np.empty((bounds[-1], m), np.int8)
    effects = random.standard_normal((m, len(genetic))) @ genetic.T / np.sqrt(2 * p @ (1 - p))
    values, step = np.empty((len(calls), len(genetic))), max(2**21 // m, 1)
    for start, stop in pairwise(np.union1d(bounds, np.arange(0, len(calls), step))):
        if start < bounds[1]:
            calls[start:stop] = (random.random((2, stop - start, m), np.float32) < p).sum(axis=0)
        else:  # a parent with 0, 1 or 2 copies passes on (copies + coin) // 2
            coins = random.integers(4, size=(stop - start, m), dtype=np.int8)
            from_sire, from_dam = calls[sires[start:stop]] + (coins & 1), calls[dams[start:stop]] + (coins >> 1)
            calls[start:stop] = (from_sire >> 1) + (from_dam >> 1)
        values[start:stop] = calls[start:stop] @ effects - 2 * p @ effects
    return calls, values, effects
