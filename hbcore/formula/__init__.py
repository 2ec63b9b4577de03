"""lme4's formula language, from a table to arrays.

    text --syntax--> tree --terms--> model terms --evaluate--> variables --matrix--> X and Z

The parser and the evaluator are our own rather than formulaic's, for two reasons. On sleepstudy formulaic 1.2.2 needs
2.1 ms for the two model matrices alone, over half the time allowed for the whole fit. And it hands the formula's text
to `eval`, whereas a formula here may come from a saved file and can call only the functions that are listed or passed.
"""

from .design import Design, GroupingFactor, build_design
from .encoder import Encoded, EncodedFactor, Encoder

__all__ = ["Design", "Encoded", "EncodedFactor", "Encoder", "GroupingFactor", "build_design"]
