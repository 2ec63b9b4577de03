"""Probability distributions: one set of classes for priors, nodes of a hierarchy and conjugate posteriors."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
