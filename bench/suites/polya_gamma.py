"""Pólya-Gamma draws beside the polyagamma package, at one tilt and at a tilt for each draw."""

import numpy as np

from bench.case import OURS, Case, Inputs, Job, Target

SIZE = 200_000


def tilts(tilt):
    return np.random.default_rng(0).normal(0, 2, SIZE) if tilt is None else tilt


def figures(draws):
    return {"mean": draws.mean(), "sd": draws.std()}


def ours(data, shape, tilt):
    import hbcore as hb

    z = tilts(tilt)
    return lambda: hb.PolyaGamma(shape, z).rvs(SIZE, rng=1), figures


def with_polyagamma(data, shape, tilt):
    from polyagamma import random_polyagamma

    z = tilts(tilt)
    return lambda: random_polyagamma(shape, z, size=SIZE, random_state=1), figures


def case(shape, tilt):
    name = f"shape-{shape}-tilt-{'varied' if tilt is None else tilt}"
    jobs = [Job(OURS, ours), Job("polyagamma", with_polyagamma, ["polyagamma"])]
    return Case(name, Inputs(None, {"shape": shape, "tilt": tilt}), jobs, [Target(2)] * (shape == 1))


CASES = [case(1, None), case(1, 0), case(0.5, None), case(10, None)]
