"""Libraries that only some features need."""

from importlib import import_module
from typing import Any

_EXTRAS = {"arviz": "arviz", "xarray": "arviz", "matplotlib": "plots"}


def optional(module: str, feature: str) -> Any:
    library = module.partition(".")[0]
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(f"{feature} needs {library}: pip install 'hbcore[{_EXTRAS[library]}]'") from error
