"""How a mixed model reads its response for a family: as trials, limits, categories or liabilities."""

from hbcore.families.family import Family
from hbcore.mixed.families.response import GlmResponse

__all__ = ["Family", "GlmResponse"]
