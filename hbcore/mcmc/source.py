"""What a model gives to the chain loop."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from hbcore._native.base.rng import Stream
from hbcore._native.mcmc.sampler import Sampler
from hbcore.mcmc.run import Run
from hbcore.mcmc.variable import Variable

MakeSampler: TypeAlias = Callable[[Stream], Sampler]
Draw: TypeAlias = dict[str, np.ndarray]  # one value of each variable
TUNING = " tuning"  # in a draw that starts an update: the worth of its sampler's tuning, and then that tuning


class Source(ABC):
    """A posterior distribution, stated in plain values: it travels to other processes, and stays with the draws."""

    @property
    def update_warmup(self) -> int:
        """The steps of warm-up after `with_data`."""
        return 30

    @property
    def n_data(self) -> int:
        """The count that `with_data` raises. Unless it is zero, its samplers have `tuning`, which after a draw gives
        what they have learnt as a vector, and `inherit`, which takes that and the number of draws it is worth.
        """
        return 0

    @property
    def holds_gil(self) -> bool:
        """Whether steps call Python, so that by default the chains share one thread."""
        return False

    @abstractmethod
    def variables(self) -> Sequence[Variable]:
        """What `Sampler.record` writes: the latent ones in order to its second array, the others to its first."""

    @abstractmethod
    def prepare(self) -> MakeSampler:
        """Set up what one process's chains share. The result must make a sampler from its stream alone."""

    def with_data(self, new_data: Any) -> "Source":
        """The same model and priors, given its data and these too. It may take keywords, such as new regressors."""
        raise TypeError("this kind of posterior cannot take new data; state the model with all the data, and sample it")

    def responses(self) -> Sequence[np.ndarray]:
        """In the order in which they came, and in parts of which the last has all that `with_data` added."""
        return ()

    def start_at(self, sampler: Any, draw: Draw) -> None:
        """Before its first step, put a sampler at a draw given the earlier data, whose arrays may be shorter.

        One that begins by finding the mode with its latent values integrated out has no need of it.
        """
        return

    def basis(self) -> np.ndarray:
        """Numbers of order one that identify the samplers' coordinates, if another machine could choose others."""
        return np.empty(0)

    def present(self, run: Run) -> Run:
        """New draws as users are to see them."""
        return run

    def shown(self) -> Sequence[Variable]:
        """The variables after that."""
        return self.variables()

    @abstractmethod
    def posterior(self, run: Run) -> Any:
        """A `Posterior` of these draws and this source, or the model's own subclass of it."""
