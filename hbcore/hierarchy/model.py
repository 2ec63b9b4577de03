"""The statement of a hierarchy, and what can be asked of it."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, Unpack, cast

import numpy as np

from hbcore._checks import RngLike, as_flag, as_generator, as_integer, listing
from hbcore._report import Report, Reportable
from hbcore.distributions.base import Distribution
from hbcore.hierarchy import approximation, calibration, drawing, fields
from hbcore.hierarchy.approximation import EmpiricalBayes, NormalApproximation
from hbcore.hierarchy.axes import Axis
from hbcore.hierarchy.expression import Expression
from hbcore.hierarchy.graph import Graph
from hbcore.hierarchy.integrals import Integral, Integrator
from hbcore.hierarchy.levels import Level
from hbcore.hierarchy.nodes import Node, ancestry
from hbcore.hierarchy.posterior import HierarchyPosterior
from hbcore.hierarchy.sampling import TARGET_ACCEPT
from hbcore.hierarchy.simulation import simulate
from hbcore.hierarchy.source import HierarchySource, posterior_setup
from hbcore.hierarchy.steps import history
from hbcore.mcmc import ChainOptions, Estimate, run_chains

if TYPE_CHECKING:
    import pandas as pd


class Hierarchy(Graph, Reportable):
    """A model stated from the top level down: `add` each latent node, and `observe` the data."""

    def add(self, name: str, law: Distribution, size: int | Sequence[int] | None = None) -> Node:
        """Add a latent node.

        Parameters
        ----------
        name : str
            Its name in the posterior.
        law : distribution
            Its parameters may be numbers, arrays, earlier nodes or expressions of those.
        size : int or tuple of int, optional
            The shape of its independent values; by default one for each entry of its parameters.

        Returns
        -------
        Node
            For use in later distributions and expressions. For an intrinsic field it is a defined quantity, made from a
            node ``<name>_unconstrained``.
        """
        if not fields.is_constrained(law):
            return self._insert(name, law, size, None)
        self._check_new(name, [])
        node = self._insert(f"{name}_unconstrained", law, size, None)
        return cast(Node, self.define(name, fields.constrained(node, law.parameters["field"])))

    def observe(self, name: str, law: Distribution, data: Any) -> Node:
        """Add an observed node, with the shape of the data.

        Parameters
        ----------
        name : str
            Its name.
        law : distribution
            As in `add`.
        data : array_like
            Values that are NaN, None or masked are imputed.

        Returns
        -------
        Node
            For use in later distributions and expressions.
        """
        if data is None:
            raise TypeError(f"the data of {name} must be numbers, not None; use add() for a latent node")
        return self._insert(name, law, None, data)

    def define(self, name: str, expression: Expression) -> Expression:
        """Record a function of the nodes with every draw.

        Parameters
        ----------
        name : str
            Its name in the posterior.
        expression : Expression
            A function of the nodes.

        Returns
        -------
        Expression
            For use in later distributions and expressions.
        """
        if not isinstance(expression, Expression):
            raise TypeError(f"{name} must be an expression of nodes, not {type(expression).__name__}")
        self._check_new(name, [expression])
        self._defined[name] = expression
        return expression

    def _insert(self, name: str, distribution: Distribution, size: Any, data: Any) -> Node:
        self._check_new(name, distribution.parameters.values() if isinstance(distribution, Distribution) else [])
        return self._adopt(Node(name, distribution, size, data))

    def _adopt(self, node: Node) -> Node:
        self._nodes[node.name] = node
        self._data.update(node.observed)
        return node

    def _check_new(self, name: str, values: Iterable[Any]) -> None:
        if not isinstance(name, str) or not name:
            raise TypeError(f"a node's name must be text, not {name!r}")
        if name in self._nodes or name in self._defined:
            raise ValueError(f"the model already has a node named {name!r}")
        expressions = [value for value in values if isinstance(value, Expression)]
        for part in (variable.data for expression in expressions for variable in expression.op.variables):
            if part is None:
                raise ValueError(f"{name} uses the state of a scan; add nodes outside its step, and pass them in")
            if part.name not in self._nodes or part not in self._nodes[part.name].parts:
                raise ValueError(f"{name} uses {part.name}, which is a node of another model")

    def _statement(self) -> dict[str, Any]:
        """The arguments of `_restated`, with a step in place of each expression."""
        nodes = [node.step for node in self._nodes.values()]
        defined = {name: expression.step for name, expression in self._defined.items()}
        given = {part.name: values.reshape(self[part.name].shape) for part, values in self._given.items()}
        statement = {"steps": history([*nodes, *defined.values()]), "nodes": nodes, "defined": defined, "given": given}
        labels = {node.name: [axis.labels for axis in node.axes] for node in self._free()}
        labels = {name: own for name, own in labels.items() if any(index is not None for index in own)}
        return statement | {"labels": labels} if labels else statement

    @classmethod
    def _restated(
        cls,
        steps: Any,
        nodes: list[Node],
        defined: dict[str, Expression],
        given: dict[str, Any],
        labels: dict[str, Any] | None = None,
    ) -> Self:
        """The `steps` have done their work by being replayed first."""
        model = cls.__new__(cls)
        Hierarchy.__init__(model)
        for node in nodes:
            model._check_new(node.name, node.distribution.parameters.values())
            model._adopt(node)
        for name, expression in defined.items():
            model.define(name, expression)
        for name, indexes in (labels or {}).items():
            for axis, length, index in zip(model[name].axes, model[name].shape, indexes, strict=True):
                if index is not None and len(index) != length:
                    raise ValueError(f"the labels of {name} do not have its shape")
                axis.adopt(Axis(index))
        return model.given(given)

    def __reduce__(self) -> tuple[Any, ...]:
        added = {name: value for name, value in vars(self).items() if name not in vars(Hierarchy())}  # by a subclass
        return self._restated, tuple(self._statement().values()), added

    def __copy__(self) -> Self:
        other = type(self).__new__(type(self))
        vars(other).update({name: copy.copy(value) for name, value in vars(self).items()})
        return other

    def given(self, values: Mapping[str, Any] | None = None, /, **keywords: Any) -> Self:
        """The model conditional on values of some latent nodes.

        Parameters
        ----------
        values : dict, optional
            By the nodes' names.
        **keywords : dict
            The same as keywords.

        Returns
        -------
        Hierarchy
            A new model.
        """
        values = {**(values or {}), **keywords}
        other = copy.copy(self)
        other._given |= {
            node.parts[0]: node.supported_value(values[node.name]).ravel() for node in self._latent(values)
        }
        return other

    def level(self, *names: str | Node) -> Level:
        """These latent nodes as one level, whose likelihood has the levels below integrated out."""
        if not names:
            raise ValueError("name the nodes of the level")
        return Level(copy.copy(self), self._latent(names))

    def sample(
        self,
        draws: int = 1000,
        *,
        warmup: int = 500,
        collapse: bool = True,
        init: Mapping[str, Any] | None = None,
        target_accept: float = TARGET_ACCEPT,
        **options: Unpack[ChainOptions],
    ) -> HierarchyPosterior:
        """Draw from the posterior.

        Parameters
        ----------
        draws : int, default 1000
            The draws to keep in each chain.
        warmup : int, default 500
            The steps of each chain that tune the sampler and are discarded.
        collapse : bool, default True
            Whether to integrate out what has a closed form.
        init : dict, optional
            Values of some latent nodes, at which every chain starts.
        target_accept : float, default TARGET_ACCEPT
            A higher one shortens HMC's steps.
        **options : dict
            Those of every sampler, such as `chains` and `rng`; see `MixedModel.sample`.

        Returns
        -------
        HierarchyPosterior
            The draws by name.
        """
        if not isinstance(init := {} if init is None else init, Mapping):
            raise TypeError(f"init must be a dict of values by node, not {type(init).__name__}")
        start = {node.name: node.supported_value(init[node.name]) for node in self._latent(init)}
        source = HierarchySource(copy.copy(self), as_flag("collapse", collapse), start, float(target_accept))
        return run_chains(source, draws, warmup, **options)

    def plan(self, *, collapse: bool = True) -> Report:
        """How `sample` updates each node."""
        setup, forward = posterior_setup(self, as_flag("collapse", collapse))
        updates = setup.updates | dict.fromkeys(forward, "drawn from its prior, as nothing observed depends on it")
        for elimination in setup.reduction.eliminations:
            jointly = ", jointly with the other such nodes" if len(elimination.parts) > 1 else ""
            updates |= dict.fromkeys(
                elimination.parts, f"integrated out; exact {elimination.family} Gibbs draw{jointly}"
            )
        free = self._free()
        names = [node.name if node.data is None else f"{node.name} (missing)" for node in free]
        return Report().table({"node": names, "update": [updates[node.parts[0]] for node in free]})

    def log_joint(self, values: Mapping[str, Any] | None = None, /, **keywords: Any) -> float:
        """The log of the product of every node's density, at the data and these values of the other nodes.

        Parameters
        ----------
        values : dict, optional
            By the nodes' names.
        **keywords : dict
            The same as keywords.

        Returns
        -------
        float
            With every normalising constant.
        """
        known = self._values({**(values or {}), **keywords}, self._free())
        return -np.inf if known is None else Integral(self._parts(), {**self._known, **known}).closed_form()

    def log_evidence(
        self, *, rng: RngLike = None, method: str = "auto", draws: int = 1000, collapse: bool = True
    ) -> Estimate:
        """The log marginal likelihood of the data, given whatever was given.

        Parameters
        ----------
        rng : int or numpy.random.Generator, optional
            The seed of the random numbers.
        method : {"auto", "quadrature", "monte carlo"}, default "auto"
            How to integrate what has no closed form. "auto" takes quadrature if that succeeds.
        draws : int, default 1000
            For Monte Carlo, those in each of eight chains.
        collapse : bool, default True
            Whether to integrate out what has a closed form.

        Returns
        -------
        Estimate
            Its `value` and `se`.
        """
        return Integrator(rng, method, draws, collapse)("the evidence", self._data, self._given)

    def _top(self, names: Sequence[str | Node]) -> list[Node]:
        """By default the latent nodes that have no latent parents, and that the data depend on."""
        relevant = set(ancestry(self._data))
        free = [node for node in self._free() if node.data is None and node.parts[0] in relevant]
        tops = [node for node in free if not node.whole and not set(node.parents) & {other.name for other in free}]
        if not (nodes := self._latent(names) if names else tops):
            raise ValueError("the model has no continuous top-level node that the data depend on")
        return nodes

    def laplace(self, *names: str | Node, transformed: bool = True) -> NormalApproximation:
        """The marginal posterior mode of some nodes, by default the top level, and the normal approximation.

        Parameters
        ----------
        *names : str
            Latent nodes; by default the top level.
        transformed : bool, default True
            Whether both are for the logs of positive nodes and the logits of bounded ones.

        Returns
        -------
        NormalApproximation
            The mode and the covariance.
        """
        return approximation.normal_approximation(
            copy.copy(self), self._top(names), as_flag("transformed", transformed)
        )

    def empirical_bayes(self, *names: str | Node, rng: RngLike = None, collapse: bool = True) -> EmpiricalBayes:
        """Maximise the likelihood of some nodes, by default the top level, by EM over the levels below.

        Parameters
        ----------
        *names : str
            Latent nodes; by default the top level.
        rng : int or numpy.random.Generator, optional
            The seed of the random numbers.
        collapse : bool, default True
            Whether to integrate out what has a closed form.

        Returns
        -------
        EmpiricalBayes
            The estimates of those nodes.
        """
        nodes = self._top(names)
        collapse = as_flag("collapse", collapse)
        return approximation.empirical_bayes(nodes, self._data, self._given, as_generator(rng), collapse)

    def prior_predictive(self, draws: int = 1000, *, rng: RngLike = None) -> dict[str, np.ndarray]:
        """Simulate every node that is not given, the observed ones included.

        Parameters
        ----------
        draws : int, default 1000
            The number of simulations.
        rng : int or numpy.random.Generator, optional
            The seed of the random numbers.

        Returns
        -------
        dict of ndarray
            By name, each shaped (draw, ...).
        """
        self._require_given_from_the_top()
        nodes = [node for node in self._nodes.values() if node.parts[0] not in self._given]
        rows = np.empty((as_integer("draws", draws, minimum=1), 0))
        return simulate(nodes, self._quantities(), self._given, [], rows, rng)

    def calibrate(
        self, replicates: int = 200, *, draws: int = 1000, warmup: int = 500, rng: RngLike = None
    ) -> "pd.DataFrame":
        """Simulation-based calibration: simulate the whole model, sample given those data, and rank the truth.

        Parameters
        ----------
        replicates : int, default 200
            The number of simulated data sets.
        draws : int, default 1000
            The draws to keep in each chain.
        warmup : int, default 500
            The steps of each chain that tune the sampler and are discarded.
        rng : int or numpy.random.Generator, optional
            The seed of the random numbers.

        Returns
        -------
        DataFrame
            For each quantity, `bias` should be near 0 and `spread` near 1, both in posterior standard deviations, and
            `coverage` of the 90% interval near 0.9. `calibrated` allows for the number of quantities in judging `p`.
        """
        self._require_given_from_the_top()
        counts = as_integer("replicates", replicates, minimum=10), as_integer("draws", draws, minimum=100)
        return calibration.calibrate(self, *counts, warmup, as_generator(rng))

    def _require_given_from_the_top(self) -> None:
        if above := [part.name for part in ancestry(self._given) if part not in self._given]:
            raise ValueError(f"simulation runs downwards, so {listing(above)} must be given too")

    def _shaded(self) -> set[str]:
        """The nodes that are observed or given."""
        return {part.name for part in self._known}

    def to_dot(self) -> str:
        """The graph in Graphviz's language."""
        return drawing.to_dot(list(self._nodes.values()), self._shaded())

    def draw(self, ax: Any = None) -> Any:
        """Draw the graph with matplotlib, and return the axes."""
        return drawing.draw(list(self._nodes.values()), self._shaded(), ax)

    def _report(self) -> Report:
        report = Report().heading("Hierarchy")
        shaded = self._shaded()
        for name, node in self._nodes.items():
            state = ""
            if name in shaded:
                state = ", given" if node.data is None else ", observed"
            report.line(f" {name}{list(node.shape) or ''} ~ {node.distribution!r}{state}")
        for name, expression in self._defined.items():
            report.line(f" {name} = {expression}")
        return report
