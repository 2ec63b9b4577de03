"""Bulk ESS a second of the worst fixed effect or variance parameter, warm-up included."""

from bench.case import Target
from bench.mixed import posterior_case
from bench.peers import bambi, mcmcglmm
from bench.problems import REAL


def case(name, target, warmup, draws, **options):
    """`warmup` and `draws` are MCMCglmm's, chosen so that it ends within minutes."""
    peers = [bambi.SAMPLE, mcmcglmm.sample(warmup, draws)]
    return posterior_case(name, REAL[name], peers, targets=[Target(target)], **options)


CASES = [
    case("sleepstudy", 20, warmup=1000, draws=10_000, quick=["MCMCglmm"]),
    case("chem97", 300, warmup=500, draws=5000, quick=["hbcore"]),
    case("insteval", 300, warmup=100, draws=900, memory_target=400e6, quick=["hbcore"]),
]
