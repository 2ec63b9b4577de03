"""What results need in order to be saved. The format itself is in `hbcore.storage`, which is imported on first use."""

from dataclasses import dataclass
from os import PathLike
from typing import Any, NoReturn


class Saveable:
    """A result that can be written to a file. Its class needs a kind in `hbcore.storage`."""

    def save(self, path: str | PathLike) -> None:
        """Write one file that `hb.load` reads. It holds the data that the model used, and replaces any file whole."""
        from hbcore.storage.files import save

        save(self, path)


@dataclass(frozen=True)
class Outside:
    """Stands for a function of the user's, which no file can hold."""

    name: str

    def __call__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise ValueError(
            f"this needs your function {self.name!r}, which was not kept with the result; "
            f"supply it with hb.load(path, functions={{{self.name!r}: ...}})"
        )
