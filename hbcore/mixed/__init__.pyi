from .fit import MixedFit as MixedFit
from .model import MixedModel as MixedModel
from .posterior import MixedPosterior as MixedPosterior
