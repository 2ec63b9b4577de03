"""A mixed model's priors: the user's, the defaults for the rest, and both in the standard form's coordinates."""

import math
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from hbcore._checks import as_real, hint, listing
from hbcore._native.terms.hyperprior import Hyperprior
from hbcore.distributions import LKJ, HalfStudentT, InverseWishart, MultivariateNormal, Normal
from hbcore.distributions.base import Continuous, Distribution
from hbcore.distributions.priors import TermPrior, as_priors, check_names, sd_or_variance
from hbcore.formula.design import spans_of
from hbcore.mixed.form.group import Group
from hbcore.mixed.form.outliers import resistant_spread
from hbcore.mixed.form.related import relation_scale
from hbcore.mixed.form.standard import Response, StandardForm, starts_with_intercept
from hbcore.mixed.parameters.table import hyperparameters_of

if TYPE_CHECKING:
    from hbcore.mixed.priors.tails import Tail

# The default half-t distribution of a standard deviation; its scale is in units of the spread.
SD_SCALE = 2.5
SD_DF = 3.0
_FIXED_SCALE = 10.0  # of the default prior of beta, in standard deviations of a Gaussian response
_FURTHER_SD = 2.5  # of the coefficients of a log dispersion, or of the logit of zero inflation
# A key of `priors` that states what the defaults scale with: for each trait, the `Units` fields named below.
SCALES = "_scales"
_STATED_SCALES = "fixed_width", "spread", "row_sd"


@dataclass(frozen=True)
class Scalar:
    """A family's one positive parameter, which the sampler moves along with the variances."""

    name: str
    default: Continuous | None  # None for the half-t distribution of a residual sd
    unit: float  # a standard value of one, in the user's units
    start: float  # standard
    square_name: str | None = None  # for a prior on its square


@dataclass(frozen=True, eq=False)
class Units:
    """On the scale of the linear predictor, which is the whitened X times `origin`, plus `scale` x the standard one."""

    centre: float
    spread: float
    fixed_width: float  # of the default prior of beta
    origin: np.ndarray
    scale: float
    scalar: Scalar | None
    row_sd: float = 1.0  # the spread of a row of weight one
    mean_width: float | None = None  # replaces `fixed_width` along a column of ones
    separated: np.ndarray | None = None  # see `LinkPrior`
    further: Any = ()  # the prior means of the coefficients of any further predictors

    def scales(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in _STATED_SCALES}

    def with_scales(self, scales: Mapping[str, float]) -> "Units":
        """Stated scales, in place of all that the defaults learn from the data but their centre."""
        values: dict[str, Any] = {name: as_real(name, scales[name], above=0) for name in _STATED_SCALES}
        return replace(self, **values, mean_width=None, separated=None)


def gaussian_units(form: StandardForm, response: Response, resistant: bool = False) -> Units:
    """A row with almost no weight may be far out, and must not widen the spread; nor any outlier, if `resistant`."""
    centre, variance, _ = form.deviations(response)
    explained = response.origin
    if form.constant is not None:
        explained = explained - form.constant * (form.constant @ explained)
    weighted = float(explained @ explained) + response.scale**2 * response.total_squares / form.n
    # With weights of geometric mean one, no single heavy row can make the spread small.
    typical = min(variance, weighted * math.exp(min(-form.log_weights / form.n, 700)))
    if form.known_scale:
        known, sigma = np.median(form.design.row_values["known_se"]) ** 2, None
    else:
        known, sigma = 0.0, Scalar("sigma", None, response.scale * math.sqrt(form.mean_weight), 0.7, "sigma2")
    width, row_sd = _FIXED_SCALE * math.sqrt(variance + known), math.sqrt(form.mean_weight * weighted)
    spread = math.sqrt(typical + known)
    share = min(resistant_spread(form, response) / spread, 1) if resistant else 1
    return Units(centre, share * spread, width, response.origin, response.scale, sigma, share * row_sd)


def wide_sd(units: Units, n_levels: int) -> float:
    """Each level's prior pulls a little on sigma. This width keeps their sum far below sigma's posterior sd."""
    return units.fixed_width * n_levels**0.25


class Columns(NamedTuple):
    """Effects that share a covariance matrix. The spread and the unit are numbers, or have one value a column."""

    keys: tuple[str, str, str]  # of the priors of their standard deviations, variances and correlations
    owner: str
    names: list[str]
    blocks: tuple[int, ...]
    to_user: np.ndarray
    standardised: np.ndarray  # see `standardised_to_user`
    spread: Any
    unit: Any
    structured: Mapping[int, Any] = MappingProxyType({})  # the structures, by block


class Priors:
    """`descriptions` says in words what each prior is. `tails` has the prior and the start of their parameters."""

    held: Mapping[str, float] = {}  # the scalars that are given

    def __init__(
        self, form: StandardForm, units: Units, stated: Mapping[str, Any] | None, tails: Sequence["Tail"] = ()
    ) -> None:
        self._form = form
        self._stated = as_priors(stated)
        scales = self._stated.pop(SCALES, None)
        self.units = units if scales is None else units.with_scales(scales[0])
        self._separated = units.separated
        self._learnt = {} if scales is None else dict(scales[0])
        self._check_names([name for tail in tails for name in tail.names])
        self.descriptions: dict[str, str] = {}
        self.fixed_precision, self.fixed_side = self._fixed()
        self.scalar = None if units.scalar is None else self._scalar(units.scalar)
        by_group = {group: self._covariances(self._columns(group)) for group in form.groups}
        self.terms = [by_group[group] for group in form.by_size]
        self.hyperpriors = {name: self._hyperprior(name, each) for name, each in hyperparameters_of(form).items()}
        self.tails = {name: prior for tail in tails for name, prior in tail.priors(self._stated).items()}
        self.descriptions |= {name: prior.description for name, prior in self.tails.items()}

    @property
    def spreads(self) -> np.ndarray:
        """Of each trait."""
        return np.array([self.units.spread])

    def scales(self) -> list[dict[str, float]]:
        """What the defaults scale with, as `SCALES` states it."""
        return [self.units.scales()]

    def learnt(self, name: str, value: Any) -> Any:
        """Whatever a default takes from the rows goes through here. After an update, it is what the first rows gave."""
        return self._learnt.setdefault(name, value)

    def kept(self) -> list[dict[str, Any]]:
        """`scales` with all that was `learnt`, so that a model of more rows has these priors."""
        learnt = dict(self._learnt)
        if "beta" not in learnt:
            learnt["beta"] = list(self._form.fixed_names), *self._in_user_units()
        first, *others = self.scales()
        return [learnt | first, *others]

    def _in_user_units(self) -> tuple[np.ndarray, np.ndarray, str]:
        """`_default_fixed` for the user's coefficients."""
        (mean, root, words), to_user = self._default_fixed(), self._form.fixed.to_user
        return to_user @ mean, np.ascontiguousarray(solve_triangular(to_user, root.T, trans="T").T), words

    def _first_fixed(self) -> tuple[np.ndarray, np.ndarray, str]:
        """`_default_fixed` as the first rows gave it, which is kept for the user's coefficients."""
        if self._learnt["beta"][0] != list(self._form.fixed_names):
            self._learnt["beta"] = self._with_new_columns(*self._learnt["beta"])
        (_, mean, root, words), to_user = self._learnt["beta"], self._form.fixed.to_user
        return solve_triangular(to_user, mean), root @ to_user, words

    def _with_new_columns(self, names: list[str], mean: np.ndarray, root: np.ndarray, words: str) -> tuple[Any, ...]:
        """Given the earlier coefficients, which keep their prior, these get the default of all the rows so far."""
        places = {name: place for place, name in enumerate(self._form.fixed_names)}
        if lost := [name for name in names if name not in places]:
            raise ValueError(f"with the new rows, {listing(lost)} has no column of its own; sample all the rows anew")
        earlier, present = np.array([places[name] for name in names], int), copy(self)
        new = np.setdiff1d(np.arange(len(places)), earlier)
        present.units = replace(self.units, separated=self._separated)
        own_mean, own_root, _ = present._in_user_units()
        k, order = len(new), np.r_[new, earlier]
        given = np.linalg.qr(own_root[:, order]).R[:k]  # with the new ones first, these rows condition them
        shift = solve_triangular(given[:, :k], given[:, k:] @ (mean - own_mean[earlier]))
        root, back = np.vstack([given, np.pad(root, [(0, 0), (k, 0)])]), order.argsort()
        return list(places), np.r_[own_mean[new] - shift, mean][back], np.ascontiguousarray(root[:, back]), words

    def _hyperprior(self, name: str, parameter: Any) -> Continuous | None:
        """The stated one, if there is one."""
        prior = self._stated.get(name)
        if prior is not None and (not isinstance(prior, Continuous) or prior.batch_shape):
            raise TypeError(f"the prior of {name} must be one continuous distribution, not {prior!r}")
        if prior is not None and not np.diff(np.clip(prior.support(), *parameter.domain)):
            raise ValueError(f"{name} lies in {parameter.domain}, and its prior {prior!r} allows no such value")
        self.descriptions[name] = parameter.default_in_words if prior is None else repr(prior)
        return prior

    def hyperprior(self, index: int) -> Hyperprior:
        """Of the parameters of a factor's Precision, as the sampler reads it."""
        own = hyperparameters_of(self._form, self._form.by_size[index])
        priors = [self.hyperpriors[name] or each.default() for name, each in own.items()]
        return Hyperprior(list(own.values()), priors, [self.held.get(name, math.nan) for name in own])

    def _own_names(self) -> list[str]:
        """Of the parameters other than beta and the groups'."""
        scalar = self.units.scalar
        return [] if scalar is None else [*filter(None, [scalar.name, scalar.square_name])]

    def _check_names(self, others: list[str]) -> None:
        known = ["beta", *self._own_names(), *others, *hyperparameters_of(self._form)]
        known += [f"{kind}_{group.factor.name}" for group in self._form.groups for kind in ("sd", "var", "corr")]
        check_names(self._stated, known)

    def _default_fixed(self) -> tuple[np.ndarray, np.ndarray, str]:
        """The mean of the whitened columns' coefficients, a root R of their precision R'R, and the same in words."""
        form, units, width = self._form, self.units, self.units.fixed_width
        mean = np.zeros(form.p) if form.constant is None else units.centre * form.constant
        root = np.eye(form.p) / width
        words = f"normal, with X beta about {units.centre:.4g} and sd {width:.4g} along each orthonormal column"
        if form.constant is not None and units.mean_width is not None and units.mean_width != width:
            root += np.outer(form.constant, form.constant) * (1 / units.mean_width - 1 / width)
            words += f" ({units.mean_width:.4g} for its mean)"
        if further := list(form.predictors)[1:]:
            places = np.arange(form.of_mean.p, form.p)
            mean[places], root[places, places] = units.further, 1 / _FURTHER_SD
            for name in further:
                own = form.predictors[name].fixed.predict(mean[form.feeds == name]).mean()
                words += f"; for {name}, about {own:.4g} with sd {_FURTHER_SD:g}"
        if form.flat:
            sds = ", ".join(f"{each.sd:.4g}" for each in form.flat)
            words += f"; each level of a sparse term normal about that, with sd {sds}"
        if units.separated is not None:
            root = np.linalg.qr(np.vstack([root, units.separated])).R
            words += ", narrowed along the separating effects"
        return mean, root, words

    def _fixed(self) -> tuple[np.ndarray, np.ndarray]:
        """The precision P of the standard fixed effects, and P times their prior mean.

        Each case gives a root R of the precision of the whitened coefficients, and R times their mean less `origin`.
        """
        form, units, stated = self._form, self.units, self._stated.get("beta")
        to_user = form.fixed.to_user
        is_update = "beta" in self._learnt and not form.held_beta
        if stated is None or isinstance(stated, Mapping):
            mean, root, default = self._first_fixed() if is_update else self._default_fixed()
            self.descriptions["beta"] = default
            target = root @ (mean - units.origin)
            if stated is not None:
                places, means, sds = _stated_normals(stated, form)
                # The others keep their marginal prior: the part of the root that the stated coefficients do not move.
                moved = root @ solve_triangular(to_user, np.eye(form.p)[:, places], check_finite=False)
                others = np.linalg.qr(moved, mode="complete")[0][:, len(places) :].T
                root = np.vstack([others @ root, to_user[places] / sds[:, None]])
                target = np.r_[others @ target, (means - to_user[places] @ units.origin) / sds]
                rest = [f"others {default}"] if len(stated) < form.p else []
                self.descriptions["beta"] = "; ".join(
                    [*(f"{name} {distribution!r}" for name, distribution in stated.items()), *rest]
                )
        else:
            mean, covariance = _normal_moments(stated, form)
            self.descriptions["beta"] = repr(stated)
            both = solve_triangular(
                np.linalg.cholesky(covariance), np.c_[to_user, mean - to_user @ units.origin], lower=True
            )
            root, target = both[:, :-1], both[:, -1]
        root = units.scale * root
        return root.T @ root, target @ root

    def _choose(self, sd_name: str, variance_name: str | None) -> tuple[str, Any]:
        name = sd_or_variance(self._stated, sd_name, variance_name)
        return name, self._stated.get(name)

    def _scalar(self, scalar: Scalar) -> TermPrior:
        name, distribution = self._choose(scalar.name, scalar.square_name)
        if distribution is None:
            distribution = self.learnt(name, scalar.default or HalfStudentT(SD_DF, SD_SCALE * self.units.row_sd))
        self.descriptions[name] = repr(distribution)
        start = np.array([scalar.start * scalar.unit])
        return TermPrior(
            np.array([[1 / scalar.unit]]), start, scale_distributions(name, distribution, 1), name != scalar.name
        )

    def _columns(self, group: Group) -> Columns:
        factor, name, units = group.factor, group.factor.name, self.units
        keys = f"sd_{name}", f"var_{name}", f"corr_{name}"
        to_user = units.scale * group.to_user
        scale = relation_scale(factor)
        standardised = self._standardised(replace(group, to_user=scale * group.to_user))
        spread, unit = self._sizes(group)
        standardised, spread = self.learnt(f"columns of {name}", (standardised, spread / scale))
        sizes = spread, unit / scale
        return Columns(keys, name, factor.columns, factor.blocks, to_user, standardised, *sizes, factor.structures)

    def _sizes(self, group: Group) -> tuple[Any, Any]:
        """The spread and the unit of the response that each of the group's columns adds to."""
        return self.units.spread, self.units.scale

    def _standardised(self, group: Group) -> np.ndarray:
        return standardised_to_user(group)

    def _covariances(self, columns: Columns) -> list[TermPrior]:
        sd_name, variance_name, corr_name = columns.keys
        k, blocks = len(columns.names), columns.blocks
        name, distribution = self._choose(sd_name, variance_name)
        distribution = (
            distribution._by_name(columns.names, f"the prior of {name}")
            if isinstance(distribution, Distribution)
            else distribution
        )
        on_variance = name == variance_name
        correlation = self._stated.get(corr_name, LKJ(1.0))
        if not isinstance(correlation, LKJ) or correlation.batch_shape:
            raise TypeError(f"the prior of {corr_name} must be one LKJ(eta), not {correlation!r}")
        if corr_name in self._stated and (max(blocks) == 1 or isinstance(distribution, InverseWishart)):
            raise ValueError(f"priors names {corr_name!r}, but {columns.owner} has no correlations that need a prior")

        unit, standardised = columns.unit, columns.standardised
        from_user = solve_triangular(columns.to_user, np.eye(k), check_finite=False)
        sizes = np.linalg.norm(standardised, axis=1)
        start = 0.4 * unit * sizes
        if isinstance(distribution, InverseWishart):
            if not on_variance or blocks != (distribution.dimension,) or distribution.batch_shape or columns.structured:
                raise ValueError(
                    f"an InverseWishart prior goes under {variance_name!r}, and must match one unstructured term of "
                    f"effects; {columns.owner} has {listing(columns.names)} in terms of sizes {blocks}"
                )
            self.descriptions[name] = repr(distribution)
            return [TermPrior(from_user, start, wishart=(distribution.df, np.linalg.cholesky(distribution.scale)))]

        note = ""
        if distribution is None and corr_name not in self._stated:
            distribution = HalfStudentT(SD_DF, SD_SCALE * columns.spread)
            from_user, start = from_user @ standardised, np.full(k, 0.4 * unit)
            note = "" if np.allclose(standardised, np.eye(k), 1e-14, 0) else ", for standardised columns"
        elif distribution is None:
            distribution = HalfStudentT(SD_DF, SD_SCALE * columns.spread * sizes)
        self.descriptions[name] = repr(distribution) + note
        if max(blocks) > 1:
            self.descriptions[corr_name] = repr(correlation) + note
        if columns.structured:
            eta = float(correlation.eta)
            own = f"Beta({eta:g}, {eta:g}) over the range of each correlation parameter"
            if is_low_rank := any(getattr(own, "rank", 0) for own in columns.structured.values()):
                own = "loadings in a uniform direction"
            if is_low_rank and corr_name in self._stated:
                raise ValueError(
                    f"the correlations of {columns.owner} follow from its loadings; leave out {corr_name!r}"
                )
            others = any(width > 1 and block not in columns.structured for block, width in enumerate(blocks))
            self.descriptions[corr_name] = f"{self.descriptions[corr_name]}; in a structure, {own}" if others else own
        distributions = scale_distributions(name, distribution, k)
        terms = spans_of(blocks)
        return [TermPrior(from_user[t, t], start[t], distributions[t], on_variance, correlation.eta) for t in terms]


def standardised_to_user(group: Group) -> np.ndarray:
    """From effects of columns scaled to mean square one, and centred in a term with an intercept, to the user's."""
    matrix = np.zeros_like(group.to_user)
    for place, term in enumerate(group.terms):
        structure = group.factor.structures.get(place)
        block = matrix[term, term]
        # The inverse of a whitening matrix holds the columns' means in its first row, and their spreads below it.
        root = solve_triangular(group.to_user[term, term], np.eye(len(block)), check_finite=False)
        if structure and structure.covariance.n_sds == 1:  # one scale, that of a whole row
            spreads = np.full(len(block), np.linalg.norm(root))
        elif structure and structure.rank:  # each column on its own rows, so that more items do not widen the prior
            spreads = np.linalg.norm(root, axis=0) / np.sqrt((group.factor.Z[:, term] != 0).mean(axis=0))
        elif starts_with_intercept(group.factor, term) and not structure:
            spreads = np.r_[1.0, np.linalg.norm(root[1:, 1:], axis=0)]
            block[0, 1:] = -root[0, 1:] / spreads[1:]
        else:
            spreads = np.linalg.norm(root, axis=0)
        np.fill_diagonal(block, 1 / spreads)
    return matrix


def scale_distributions(name: str, distribution: Any, k: int) -> list[Continuous]:
    """One distribution for each of k columns, from one distribution, one with k values of a parameter, or a list."""
    distributions = list(distribution) if isinstance(distribution, list | tuple) else [distribution]
    for each in distributions:
        if not isinstance(each, Continuous):
            raise TypeError(
                f"the prior of {name} must be a continuous distribution such as hb.HalfNormal(1), not {each!r}"
            )
        if np.any(each.support()[1] <= 0):
            raise ValueError(f"the prior of {name} must allow positive values, and {each!r} does not")
    if len(distributions) == 1 and distributions[0].batch_shape in ((1,), (k,)):
        values = {key: np.broadcast_to(value, k) for key, value in distributions[0].parameters.items()}
        distributions = [distributions[0].replace(**{key: value[a] for key, value in values.items()}) for a in range(k)]
    if len(distributions) not in (1, k) or any(each.batch_shape for each in distributions):
        raise ValueError(
            f"the prior of {name} must be one distribution, or one for each of its {k} columns, not {distribution!r}"
        )
    return distributions * (k // len(distributions))


def _normal_moments(distribution: Any, form: StandardForm) -> tuple[np.ndarray, np.ndarray]:
    """A vector of parameters may cover the formula's columns, or only those that were kept."""
    if isinstance(distribution, Normal | MultivariateNormal) and distribution._axes:
        names = form.fixed_names if np.size(distribution.mean()) == form.p else form.design.fixed_names
        distribution = distribution._by_name(names, "the prior of beta")
    if isinstance(distribution, Normal):
        shape = distribution.batch_shape if distribution.batch_shape not in ((), (1,)) else (form.p,)
        mean, covariance = (
            np.broadcast_to(distribution.mean(), shape),
            np.diag(np.broadcast_to(distribution.var(), shape).ravel()),
        )
    elif isinstance(distribution, MultivariateNormal):
        mean, covariance = distribution.mean(), distribution.parameters["cov"]
    else:
        raise TypeError(
            f"the prior of beta must be Normal, MultivariateNormal or a dict of Normals, not {distribution!r}"
        )
    kept = form.fixed.kept
    if mean.shape == kept.shape:
        return mean[kept], covariance[np.ix_(kept, kept)]
    if mean.shape != (form.p,):
        raise ValueError(f"the prior of beta has shape {mean.shape}, but beta is {listing(form.fixed_names)}")
    return mean, covariance


def _stated_normals(distributions: Mapping[str, Any], form: StandardForm) -> tuple[list[int], np.ndarray, np.ndarray]:
    """The places of the coefficients, and their means and standard deviations."""
    names = form.fixed_names
    for name, distribution in distributions.items():
        if name not in names:
            raise ValueError(f"the prior of beta names {name!r}, but beta is {listing(names)}{hint(name, names)}")
        if not isinstance(distribution, Normal) or distribution.batch_shape:
            raise TypeError(f"the prior of beta[{name}] must be one Normal, not {distribution!r}")
    means, sds = (
        np.array([(distribution.mu, distribution.sd) for distribution in distributions.values()], float)
        .reshape(-1, 2)
        .T
    )
    return list(map(names.index, distributions)), means, sds
