import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

import hbcore

BUILD = """
import sys
from Cython.Build import cythonize
from setuptools import setup

setup(ext_modules=cythonize(sys.argv[1], include_path=[sys.argv[2]]), script_args=["-q", "build_ext", "-b", "built"])
"""


@pytest.fixture(scope="session")
def compile_pyx(tmp_path_factory):
    """Builds a test's .pyx against hbcore's .pxd files, and imports it."""

    def build(source):
        folder = tmp_path_factory.mktemp(source.stem)
        (folder / source.name).write_bytes(source.read_bytes())
        packages = Path(hbcore.__file__).parent.parent
        subprocess.run([sys.executable, "-c", BUILD, source.name, packages], cwd=folder, check=True)
        (library,) = (folder / "built").iterdir()
        spec = importlib.util.spec_from_file_location(source.stem, library)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    return build
