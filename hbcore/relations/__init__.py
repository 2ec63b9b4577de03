"""Covariances among the levels of a grouping factor: pedigrees, genomes, neighbour graphs and given matrices."""

from .pedigree import Pedigree
from .relationship import Relationship
from .structure import Structure, resolve

__all__ = ["Pedigree", "Relationship", "Structure", "resolve"]
