from .arrays import HendersonSolution as HendersonSolution
from .arrays import henderson as henderson
from .fit import MixedFit as MixedFit
from .model import MixedModel as MixedModel
from .posterior import MixedPosterior as MixedPosterior
from .shrinkage import Horseshoe as Horseshoe
from .shrinkage import Lasso as Lasso
from .shrinkage import NormalGamma as NormalGamma
