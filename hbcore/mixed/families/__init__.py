"""The families of the response: their registry, their links, and one compiled file for each log-density."""

from hbcore.mixed.families.family import Family
from hbcore.mixed.families.response import GlmResponse

__all__ = ["Family", "GlmResponse"]
