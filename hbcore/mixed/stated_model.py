"""A model once it is stated: its engine, its priors and its fit."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

from hbcore._checks import as_integer, listing
from hbcore._runtime import single_blas_thread, warn
from hbcore.formula import Design
from hbcore.mixed.fit import MixedFit
from hbcore.mixed.fitting.driver import estimate_of
from hbcore.mixed.form.identifiability import check_against_fixed, check_related, straight_curves
from hbcore.mixed.form.parent_groups import with_parent_groups
from hbcore.mixed.priors.stated import Priors, as_priors
from hbcore.mixed.statement import Statement


class StatedModel:
    """What the chains and the posterior use. `MixedModel` adds the reading of a formula and data, and `sample`."""

    @classmethod
    def _stated(cls, statement: Statement) -> Self:
        """A model that was stated before, so its warnings are not given again."""
        model = cls.__new__(cls)
        model._state(statement, quietly=True)
        return model

    def _state(self, statement: Statement, quietly: bool = False) -> None:
        self._statement = statement
        self._engine = statement.engine()
        self._form = self._engine.form
        if statement.priors is not None:
            self._priors  # noqa: B018  (so that a faulty prior is refused now)
        if self._form.dropped and not quietly:
            warn(f"Dropped as collinear with earlier columns: {listing(self._form.dropped)}")

    @property
    def formula(self) -> str:
        """The formula, as text."""
        return self._form.design.formula

    def _with_dense_X(self, reason: str) -> Self:
        design = self._statement.data
        assert isinstance(design, Design)
        return self._stated(replace(self._statement, data=design.with_dense_X(reason)))

    @cached_property
    def _sampled(self) -> Self:
        """The model whose equations the chains use."""
        if not self._form.fixed.flat:
            return self
        from hbcore.mixed.engines.levels import are_covariates, with_wide_levels

        statement = self._statement
        assert isinstance(statement.data, Design)
        if not isinstance(stated := as_priors(statement.priors).get("beta"), Mapping | None):
            return self._with_dense_X("this prior of beta")
        design = with_wide_levels(with_parent_groups(statement.data, statement.relations), self._engine)
        further = statement.further
        if further and statement.family.name == "categorical":
            further = dict.fromkeys(further, design)
        wide = self._stated(replace(statement, data=design, further=further, priors=None))
        if not are_covariates(self._form, wide._form, stated or ()):
            return self._with_dense_X("this prior of beta")
        wide._statement = replace(wide._statement, priors=statement.priors)
        return wide

    @cached_property
    def _priors(self) -> Priors:
        if self._form.fixed.flat:
            return self._sampled._priors
        with single_blas_thread():
            return self._engine.priors(self._statement.priors)

    @property
    def priors(self) -> dict[str, str]:
        """Each prior in words, defaults included."""
        return dict(self._priors.descriptions)

    def fit(
        self, method: str | None = None, *, quadrature: int | None = None, given: Mapping[str, Any] | None = None
    ) -> MixedFit:
        """Maximise the likelihood. Heavy-tailed distributions use EM and expectation propagation.

        Parameters
        ----------
        method : str, optional
            For a Gaussian model "reml", the default, or "ml". A GLMM chooses an accurate way to integrate over its
            effects, unless this is "laplace", "ep" or "quadrature". A dispersion, a zero inflation and heavy tails have
            "reml" too, which is their default if the fixed effects are many.
        quadrature : int, optional
            A number of Gauss-Hermite nodes, of which 1 is Laplace's approximation.
        given : dict, optional
            Parameters to hold at stated values, under the posterior's names. With every variance given, the fit is
            BLUP.

        Returns
        -------
        MixedFit
            The estimates, with their errors, tests and predictions.
        """
        if quadrature is not None:
            quadrature = as_integer("quadrature", quadrature, minimum=1, maximum=100)
        given = self._engine.response.held(given)
        engine = self._statement.engine_for_fit(self._engine, given)
        method = method if method is None else str(method).lower()
        table = engine.parameters(copied(given) or straight_curves(engine.form) or None)
        # Holding one variance may identify the others.
        is_known = table.is_empty and not engine.form.predictors
        if not (is_known or (table.stated and any(row.is_held for row in table.rows))):
            check_against_fixed(engine.form)
            check_related(engine.form, engine.has_sigma)
        return MixedFit(self._statement, estimate_of(engine, method, quadrature, table))


def copied(value: Any) -> Any:
    """So that later changes to the caller's dicts, lists and arrays do not reach a result."""
    if value is None:
        return None
    return {key: copied(item) for key, item in value.items()} if isinstance(value, Mapping) else deepcopy(value)
