"""The model class that users call, and the sums of chunks that lead to one."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import partial
from typing import Any, Unpack

import numpy as np

from hbcore._checks import as_choice
from hbcore._report import Report, Reportable
from hbcore._saveable import Saveable
from hbcore.families.family import CATEGORIES, NORMAL_MIXTURES
from hbcore.formula import Design, build_design
from hbcore.formula.survival import has_censored_response
from hbcore.mcmc import ChainOptions, Run, run_chains
from hbcore.mixed.analysis.draws import Draws
from hbcore.mixed.analysis.summaries import describe_data
from hbcore.mixed.chunks import ChunkSums, is_chunked, refuse_options_that_need_rows
from hbcore.mixed.engines.engine import Engine
from hbcore.mixed.equations.probes import SOLVERS
from hbcore.mixed.families import Family
from hbcore.mixed.fit import MixedFit
from hbcore.mixed.form.known_covariance import read_covariance, with_covariance
from hbcore.mixed.form.predictors import build_designs
from hbcore.mixed.form.related import Relations, optional_columns, read_relations
from hbcore.mixed.form.residual_formula import learn_residual, read_residual
from hbcore.mixed.form.standard import StandardForm
from hbcore.mixed.form.survey import OVERALL, StatedSurvey, refuse_survey
from hbcore.mixed.form.trait_designs import build_traits, join_traits, read_formulas
from hbcore.mixed.posterior import MixedPosterior, MixedSource
from hbcore.mixed.priors.shrinkage import has_mixture
from hbcore.mixed.stated_model import StatedModel, copied
from hbcore.mixed.statement import Statement

_WARMUP_OF_ONE_DRAW = 100


class MixedModel(StatedModel, Reportable):
    """A mixed model, y = X beta + Z u + e or its generalisation, from an lme4 formula and a table.

    Parameters
    ----------
    formula : str or list of str
        Such as "y ~ x + (x | school)". A response `Surv(time, event)` is censored, and `cbind(milk, fat)` is several
        traits. A list gives each trait terms of its own; terms on one factor are correlated across traits.
    data : table
        A pandas or Polars frame, an Arrow table or a dict of arrays. A plain Gaussian model also takes a Dask DataFrame
        or an iterator of tables, of which only the `CrossProducts` are kept.
    family : str or list of str, default "gaussian"
        For measurements "gaussian"; with heavy tails "student_t" or "laplace"; with skew too "nig" or "gh". For counts
        "binomial", "beta_binomial", "poisson", "negative_binomial", "negative_binomial_1", "truncated_poisson" or
        "truncated_negative_binomial". For amounts "gamma", "lognormal", "weibull" or "tweedie", and for shares "beta".
        For categories "ordinal" or "categorical". A list names "gaussian", "binomial" or "ordinal" for each trait; the
        last two are threshold traits.
    link : str or list of str, optional
        Those of "logit", "probit", "cloglog", "log", "identity", "inverse" and "sqrt" that suit the family.
    dispersion : str, optional
        A formula such as "~ x + (1 | g)" for the log of the family's dispersion.
    zero_inflation : str, optional
        A formula for the logit of the chance of an extra zero. With a truncated family it makes a hurdle model.
    weights : str or array_like, optional
        Precisions: row i has the residual variance sigma^2 / weights[i]. In other families they multiply each row's
        log-likelihood, or are the trials of binomial shares.
    known_se : str or array_like, optional
        Each row's residual standard deviation, as in a meta-analysis.
    known_cov : matrix or DataFrame, optional
        The residuals' whole covariance instead: dense, sparse, or labelled by the table's index.
    sampling_weights : str, array_like or dict, optional
        A survey's overall weights, or those of each stage, as in {"school": "w2", "rows": "w1"}. The errors are then
        design-based.
    sampling_clusters, sampling_strata : str or array_like, optional
        The survey's primary sampling units and their strata. By default the units are the levels of the coarsest
        grouping factor, or else the rows.
    weight_scaling : {"size", "effective", "none"}, default "size"
        What the sampling weights within a cluster sum to: its sample size, its effective size, or as they are.
    relations : dict, optional
        For a grouping factor, a pedigree or a relationship matrix, as in {"animal": pedigree}. The key ("animal",
        "dam") also correlates the effects of those columns. For `icar(area)`, `bym2(area)` and `car(area)`, a graph of
        neighbours.
    effects : dict, optional
        For a grouping factor, a heavy-tailed distribution of its effects, as in {"school": "student_t"}.
    variance_by : str or array_like, optional
        Labels, each of which has a residual variance of its own.
    ar1 : tuple, optional
        The columns (time, subject), within which the residuals are an autoregression.
    residual : str, optional
        A covariance for repeated measures, such as "us(visit | id)" or for each arm "us(visit | arm / id)"; or
        "ar1(row):ar1(column)" for a field trial.
    priors : dict, optional
        Distributions under the posterior's names, such as "beta" and "sd_school". Only `sample` uses them.
    contrasts : dict, optional
        The coding of factors by name, as in {"arm": "sum"}.
    functions : dict, optional
        Further functions for the formula, by name.
    solver : {"auto", "direct", "iterative"}, default "auto"
        Whether to factor the equations or to use conjugate gradients; by default whichever costs less.
    """

    _engine: Engine
    _form: StandardForm

    def __init__(
        self,
        formula: str | Sequence[str],
        data: Any,
        *,
        family: str | Sequence[str] = "gaussian",
        link: str | Sequence[str | None] | None = None,
        dispersion: str | None = None,
        zero_inflation: str | None = None,
        weights: Any = None,
        known_se: Any = None,
        known_cov: Any = None,
        sampling_weights: Any = None,
        sampling_clusters: Any = None,
        sampling_strata: Any = None,
        weight_scaling: str = "size",
        relations: Relations | None = None,
        effects: Mapping[str, str] | None = None,
        variance_by: Any = None,
        ar1: Any = None,
        residual: str | None = None,
        priors: Mapping[str, Any] | None = None,
        contrasts: Mapping[str, Any] | None = None,
        functions: Mapping[str, Callable] | None = None,
        solver: str = "auto",
    ) -> None:
        family, link, readers = _read_families(formula, family, link)
        formula = read_formulas(formula)
        if readers:
            options = {"weights": weights, "effects": effects, "variance_by": variance_by, "ar1": ar1}
            options |= {"dispersion": dispersion, "a shrinkage prior": has_mixture(priors) or None}
            options |= {"data in chunks": is_chunked(data) or None}
            if used := [name for name, value in options.items() if value is not None]:
                raise ValueError(f"threshold traits do not go with {used[0]}")
        survey = None
        if any(option is not None for option in (sampling_weights, sampling_clusters, sampling_strata)):
            options = {"known_se": known_se, "known_cov": known_cov, "relations": relations, "effects": effects}
            options |= {"variance_by": variance_by, "ar1": ar1, "residual": residual, "priors": priors}
            options |= {"several traits": isinstance(formula, list) or readers or None}
            options |= {"data in chunks": is_chunked(data) or None, "solver='iterative'": solver == "iterative" or None}
            if used := [name for name, value in options.items() if value is not None]:
                raise ValueError(f"sampling weights, clusters and strata do not go with {used[0]}")
            survey = StatedSurvey(data, sampling_weights, sampling_clusters, sampling_strata, weight_scaling)
            solver = "direct"
        is_censored = isinstance(formula, str) and has_censored_response(formula)
        categories = None
        if family in CATEGORIES:
            from hbcore.mixed.families.categories import CategoryFamily

            categories = CategoryFamily.chosen(family, link)
        chosen = categories or Family.named(
            family, link, zero_inflation is not None, is_censored, dispersion is not None, survey is not None
        )
        formulas = {"dispersion": dispersion, "zero_inflation": zero_inflation}
        solver = as_choice("solver", solver, SOLVERS)
        priors = copied(priors)
        if isinstance(formula, list) and (chosen.is_generalised or is_chunked(data) or has_mixture(priors)):
            raise ValueError(
                "traits with their own formulas take neither a GLMM's options, chunks nor shrinkage priors"
            )
        if is_chunked(data):
            refuse_options_that_need_rows(
                family=None if chosen.is_gaussian else family,
                dispersion=dispersion,
                known_se=known_se,
                known_cov=known_cov,
                effects=effects,
                relations=relations,
                variance_by=variance_by,
                ar1=ar1,
                residual=residual,
                functions=functions,
                priors=priors if has_mixture(priors) else None,
            )
            sums = _cross_products(str(formula), data, weights, contrasts)
            self._state(Statement(sums, chosen, relations=None, effects=None, titles={}, priors=priors, solver=solver))
            return
        if known_cov is not None:
            if known_se is not None:
                raise ValueError("give known_se or known_cov, not both: the latter's diagonal has the variances")
            known_cov = read_covariance(known_cov, data)
            known_se = np.sqrt(known_cov.diagonal())
        if known_se is not None and not chosen.is_gaussian:
            raise ValueError("known_se is for a linear mixed model, with no family, link, Surv() or dispersion=")
        if weights is not None and known_se is not None:
            raise ValueError("give weights or known_se, not both: known_se already fixes each row's variance")
        structure, labels = read_residual(residual, variance_by, ar1)
        if labels and chosen.is_generalised:
            raise ValueError(
                "variance_by, ar1 and residual are for a continuous response in a linear model, not a GLMM"
            )
        build = partial(
            build_design,
            data=data,
            functions=functions,
            row_labels=labels,
            categorical_response=categories.read
            if categories
            else chosen.is_generalised and chosen.distribution.has_trials,
            traits=not chosen.is_generalised,
            trait_readers=readers,
            optional=optional_columns(data, relations),
            sparse=survey is None,
        )
        if isinstance(formula, list):
            build_all = partial(build_traits, build, formula, contrasts)
        else:
            build_all = partial(build_designs, build, formula, formulas, contrasts)
        design, further = build_all({"weights": weights, "known_se": known_se, OVERALL: survey and survey.in_use})
        if weights is not None and not design.row_values["weights"].all():
            design, further = build_all({"weights": _zero_weights_as_missing(design)})
        if survey:
            design.row_values |= survey.row_values(design, further.values())
        if categories:
            chosen, further = categories.fitted_to(design, further)

        titles = {key: name for key, name in labels.items() if isinstance(name, str)}
        learn_residual(design, structure, titles, data)
        relations = read_relations(relations, [design, *further.values()])
        if isinstance(formula, list):
            design, further = join_traits(design, further), {}
        if known_cov is not None:
            design, relations = with_covariance(design, known_cov, relations)
        self._state(Statement(design, chosen, relations, copy(effects), titles, priors, solver, further or None))

    def sample(
        self,
        draws: int = 1000,
        *,
        warmup: int = 200,
        given: Mapping[str, Any] | None = None,
        **options: Unpack[ChainOptions],
    ) -> MixedPosterior:
        """Draw from the posterior. Ctrl-C returns the draws so far, marked incomplete.

        Parameters
        ----------
        draws : int, default 1000
            The draws to keep in each chain.
        warmup : int, default 200
            The steps of each chain that tune the sampler and are discarded.
        given : dict, optional
            Parameters to hold, as in `fit`. The rest follow their conditional posterior.
        **options : dict
            The number of `chains` (4); the seed `rng`; `thin`, the steps for each kept draw (1); `threads` or an
            `executor`, which change no draw; whether to show `progress`; and `latent_memory` (256e6), the bytes beyond
            which the draws of the random effects are thinned. Their means and sds still cover every draw.

        Returns
        -------
        MixedPosterior
            The draws by name.
        """
        refuse_survey(self._form.design, "a posterior", "use fit(), or put the design's variables in the model")
        source = MixedSource(self, self._engine.response.held(copied(given)))
        (self._engine if source.engine.form.flat else source.engine).response.before_sampling()
        return run_chains(source, draws, warmup, **options)

    def _one_draw(self, given: Mapping[str, Any], generator: np.random.Generator) -> Draws:
        """The end of a short chain. Laplace's approximation would be wrong where levels have few rows."""
        return run_chains(
            _OneDrawSource(self, given), 1, _WARMUP_OF_ONE_DRAW, chains=1, rng=generator, progress=False
        )._draws()

    def _report(self) -> Report:
        return describe_data(self._engine, self._engine.title.capitalize())


MixedFit._model_of = MixedModel._stated


class _OneDraw(MixedPosterior):
    def _complaint(self) -> None:
        """One draw has no mixing to check."""


class _OneDrawSource(MixedSource):
    def posterior(self, run: Run) -> MixedPosterior:
        return _OneDraw(run, self)


def _read_families(formula: Any, family: Any, link: Any) -> tuple[str, str | None, list[Any]]:
    """The family and the link of the whole model; and if some traits have categories, the reader of each trait."""
    count = len(formula) if isinstance(formula, list | tuple) else 0
    if not isinstance(family, list | tuple):
        if count < 2 or family in NORMAL_MIXTURES:
            return family, link, []
        family = [family] * count
    if count and len(family) != count:
        raise ValueError(f"family lists {len(family)} traits, but there are {count} formulas")
    links = link if isinstance(link, list | tuple) else [link] * len(family)
    if len(links) != len(family):
        raise ValueError(f"family lists {len(family)} traits, and link {len(links)}")
    if len(family) == 1 or (len({*family}) == len({*links}) == 1 and family[0] in NORMAL_MIXTURES):
        return family[0], links[0], []
    from hbcore.mixed.families.thresholds import trait_readers

    readers = trait_readers(family, link)
    return "gaussian", None, readers if any(readers) else []


def _zero_weights_as_missing(design: Design) -> np.ndarray:
    """A weight for each row of the table, with NaN where the row is not to be used."""
    used = design.row_values["weights"]
    if not used.any():
        raise ValueError("all the weights are zero")
    weights = np.full(design.n_input, np.nan)
    weights[slice(None) if design.rows is None else design.rows] = np.where(used == 0, np.nan, used)
    return weights


class CrossProducts(ChunkSums, Saveable):
    """All that a Gaussian mixed model needs of the rows seen so far. It never changes.

    `weights` names a column of precisions, and `contrasts` is as in `MixedModel`.
    """

    def model(self, *, priors: Mapping[str, Any] | None = None, solver: str = "auto") -> MixedModel:
        """The model of the rows so far, to fit or to sample.

        Parameters
        ----------
        priors : dict, optional
            As in `MixedModel`.
        solver : str, default "auto"
            As in `MixedModel`.

        Returns
        -------
        MixedModel
            It keeps only the sums.
        """
        return MixedModel(self._formula, self, priors=priors, solver=solver)


def _cross_products(formula: str, data: Any, weights: Any, contrasts: Any) -> CrossProducts:
    if not isinstance(data, CrossProducts):
        return CrossProducts(formula, weights=weights, contrasts=contrasts).update(data)
    if formula != data.formula or weights is not None or contrasts is not None:
        raise ValueError("CrossProducts fix the formula, the weights and the contrasts; call their model()")
    return data
