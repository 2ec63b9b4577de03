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


class Source(ABC):
    """A posterior distribution, stated in plain values: it travels to other processes, and stays with the draws."""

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
