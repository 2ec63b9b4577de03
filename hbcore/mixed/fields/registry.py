"""The fields, by the names that `formula/specials.py` gives their terms."""

import re
from typing import Any

from hbcore._checks import listing
from hbcore.formula import GroupingFactor, build_design
from hbcore.formula.specials import parse_special
from hbcore.mixed.fields.areal import Bym2, Car, Icar
from hbcore.mixed.fields.field import Field
from hbcore.mixed.fields.matern import Matern
from hbcore.mixed.fields.series import Series
from hbcore.mixed.fields.walks import FirstOrderWalk, SecondOrderWalk
from hbcore.relations.graphs import Graph, as_graph

FIELDS: dict[str, type[Field]] = {
    "rw1": FirstOrderWalk,
    "rw2": SecondOrderWalk,
    "ar1": Series,
    "icar": Icar,
    "bym2": Bym2,
    "car": Car,
    "matern": Matern,
}


def field(term: str, data: Any, graph: Any = None) -> Field:
    """The field of one term of a formula, such as "ar1(day)" or "bym2(area)", for `hb.GaussianField`.

    Its `rows` index its levels by the rows of the data, and `labels()` names the levels.
    """
    if not (isinstance(term, str) and re.fullmatch(rf"\s*({'|'.join(FIELDS)})\(.*\)\s*", term)):
        raise ValueError(f"term must be one call of {listing(FIELDS)}, not {term!r}")
    if (special := parse_special(term)).by:
        raise ValueError(f"{term} has by=, which is for a formula; multiply the field by {special.by} instead")
    design = build_design(f"{special.variables[0]} ~ {term}", data, with_response=False)
    if lacking := design.n_input - len(design.factors[0].codes):
        raise ValueError(f"{lacking:,} rows lack a value for {term}; drop them first")
    return field_of(design.factors[0], None if graph is None else as_graph(graph))


def field_of(factor: GroupingFactor, graph: Graph | None) -> Field:
    if not (kind := FIELDS.get(factor.special.function if factor.special else "")):
        raise ValueError(f"term must be one call of {listing(FIELDS)}, not {factor.name!r}")
    if kind.needs_graph != isinstance(graph, Graph):
        raise ValueError(f"{factor.name} {'needs a' if kind.needs_graph else 'takes no'} graph of neighbours")
    return kind(factor, graph)
