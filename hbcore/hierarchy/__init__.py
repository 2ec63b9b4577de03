"""Hierarchies of any depth: their statement, their posterior, and each level's own quantities.

`ops`, `calculus` and `tape` are a small array language, its transformations and its compiler. `recipes` and `families`
write each distribution in it, `reduction` integrates out what has a closed form, and `chart` maps the rest.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
