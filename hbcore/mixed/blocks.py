"""The choice of the Gibbs sampler's blocks, from the structure of the design alone. Costs are rough nanoseconds."""

from itertools import combinations

from hbcore._native.layout import Layout, lay_out
from hbcore.mixed.standard import StandardForm

_AFFORDABLE = 2e5  # a factorisation this cheap makes a default run last a second or two
_PATIENCE = 2.0  # sweeps of separate blocks that one joint factorisation may cost, for the sake of independent draws


def plan_blocks(form: StandardForm) -> list[tuple[Layout, int]]:
    """Each block's layout, and how many rounds of variance updates cost little beside the rest of a sweep."""
    gram, groups = form.gram, form.by_size
    widths = [len(group.factor.columns) for group in groups]
    effects = (8 + form.p) * gram.size
    sweep = effects + sum(
        2 * gram.n_pairs(f, g) * widths[f] * widths[g] for f, g in combinations(range(len(groups)), 2)
    )
    limit = max(_AFFORDABLE, _PATIENCE * sweep) if len(groups) > 1 else float("inf")
    if whole := lay_out(gram, range(len(groups)), True, limit):
        return [(whole, _spare_rounds(effects, whole))]

    layouts: list[Layout] = []
    for f in range(len(groups)):
        # Join the block whose levels each meet the fewest of this factor's: one, if they are nested in it.
        for layout in sorted(
            layouts, key=lambda x: gram.n_pairs(x.members[0], f) / groups[x.members[0]].factor.n_levels
        ):
            if joined := lay_out(gram, [*layout.members, f], True, layout.cost + max(_AFFORDABLE, sweep) / 2):
                layouts[layouts.index(layout)] = joined
                break
        else:
            alone = lay_out(gram, [f], True)
            assert alone is not None
            layouts.append(alone)
    return [(layout, _spare_rounds(sweep / len(layouts), layout)) for layout in layouts]


def _spare_rounds(other_work: float, layout: Layout) -> int:
    return int(min(max(other_work / (6 * layout.cost + 2000), 1), 4))
