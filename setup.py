"""The compiled extensions. Everything else is in pyproject.toml."""

import gc
import os
import sys
from pathlib import Path

import numpy
import scipy
from Cython.Build import cythonize
from setuptools import Extension, setup

CHECKED = os.environ.get("HBCORE_CHECKED") == "1"  # restores Cython's bounds checks
SANITISED = os.environ.get("HBCORE_SANITISED") == "1"  # gcc's address and undefined-behaviour sanitisers
SHARED_UTILITIES = "hbcore._native._cyutility"  # one copy of the memoryview code for all modules
GENERATED = Path("build/generated")

# Neither flag changes a result: they let loops with sqrt or a comparison be vectorised.
FLAGS = [] if sys.platform == "win32" else ["-O3", "-g0", "-fno-math-errno", "-fno-trapping-math"]
LINK_FLAGS = []
if SANITISED:
    # Processors differ in what an integer made from NaN or a huge float is, so those casts are checked too.
    LINK_FLAGS = ["-fsanitize=address,undefined,float-cast-overflow"]
    FLAGS += [*LINK_FLAGS, "-fsanitize-recover=all", "-O1", "-g1", "-fno-wrapv"]


def extension(name: str, source: str) -> Extension:
    return Extension(
        name,
        [source],
        include_dirs=[numpy.get_include()],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION")],
        extra_compile_args=FLAGS,
        extra_link_args=LINK_FLAGS,
    )


def declare_blas_int() -> None:
    """Write scipy_blas.pxd. SciPy names its BLAS integer from 1.18, where it may have 64 bits; before, it is int."""
    theirs = (Path(scipy.__file__).parent / "linalg" / "cython_blas.pxd").read_text("utf-8")
    text = "from scipy.linalg.cython_blas cimport blas_int\n" if "blas_int" in theirs else "ctypedef int blas_int\n"
    ours = GENERATED / "scipy_blas.pxd"
    if not ours.exists() or ours.read_text("utf-8") != text:  # a newer file would recompile its users
        GENERATED.mkdir(parents=True, exist_ok=True)
        ours.write_text(text, "utf-8")


def only_packs_sources() -> bool:
    """Whether the commands make an sdist or metadata, for which running Cython would waste a minute."""
    builds = {"build", "build_ext", "bdist_wheel", "editable_wheel", "install", "develop"}
    return builds.isdisjoint(sys.argv) and not {"sdist", "egg_info", "dist_info"}.isdisjoint(sys.argv)


if __name__ == "__main__" and only_packs_sources():
    setup()
elif __name__ == "__main__":  # Cython's worker processes may import this file
    gc.set_threshold(200_000)  # Cython otherwise spends a tenth of its time looking for garbage
    declare_blas_int()
    # The families take the longest, so they start first.
    sources = sorted(Path("hbcore").rglob("*.pyx"), key=lambda path: ("families" not in path.parts, path))
    extensions = [extension(".".join(path.with_suffix("").parts), path.as_posix()) for path in sources]
    extensions.append(extension(SHARED_UTILITIES, "hbcore/_native/_cyutility.c"))

    setup(
        ext_modules=cythonize(
            extensions,
            nthreads=os.cpu_count(),
            include_path=[".", str(GENERATED)],
            shared_utility_qualified_name=SHARED_UTILITIES,
            compiler_directives={
                "language_level": 3,
                "boundscheck": CHECKED,
                "initializedcheck": CHECKED,
                "wraparound": False,
                "cdivision": True,
                "auto_pickle": False,
                "freethreading_compatible": True,
            },
        ),
        options={"build_ext": {"parallel": os.cpu_count()}},
    )
