"""Models with each kind of relation, and their dense oracles."""

from functools import cache

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose

import hbcore as hb
from tests.oracles.related import DenseRelated


@cache
def population(n):
    herd = hb.datasets.simulate_herd(n, generations=4, n_herds=4, lactations=3, maternal=0.15, n_markers=200, rng=3)
    generator, pedigree = np.random.default_rng(0), herd.pedigree
    data = herd.records.sample(frac=0.8, random_state=0).reset_index(drop=True)
    data = data.assign(y=data.milk / 5 - 6, x=generator.normal(size=len(data)), w=generator.gamma(5, 0.2, len(data)))
    data = data.assign(pe=data.animal, nurse=data.dam, other=data.animal)
    data["y"] += 0.5 * data.x * herd.breeding_values.loc[data.animal, "maternal"].to_numpy()
    genomic = hb.GenomicRelationship(herd.genotypes)
    A = pedigree.relationship()
    relations = {
        "pedigree": pedigree,
        "covariance": A.iloc[::-1],
        "precision": hb.Relationship(A.index, precision=np.linalg.inv(A)),
        "genomic": genomic,
        "few markers": hb.GenomicRelationship(herd.genotypes.iloc[:, :12]),
        "single step": hb.SingleStep(pedigree, hb.GenomicRelationship(herd.genotypes[n // 3 :]), blend=0.05, tune=True),
        "graph": hb.Relationship.from_graph([(i, i + 1) for i in range(1, n)], dependence=0.9),
    }
    return data, relations


KINDS = ["pedigree", "covariance", "precision", "genomic", "few markers", "single step", "graph"]
MODELS = {  # the random terms, and the keys of the relations
    "animal": ("(1 | animal) + (1 | herd)", ["animal"]),
    "repeatability": ("(1 | animal) + (1 | pe) + (x || herd)", ["animal"]),
    "regression": ("(x | animal)", ["animal"]),
    "maternal": ("(1 | animal) + (1 | dam) + (1 | nurse)", [("animal", "dam")]),
    "maternal slope": ("(x | animal) + (1 | dam)", [("animal", "dam")]),
    "uncorrelated dam": ("(1 | animal) + (1 | dam)", ["animal", "dam"]),
    "two relations": ("(1 | animal) + (0 + x | other)", ["animal", "other"]),
}


def build(kind, name, n=80, data=None, **options):
    """The model, and a function from its fit or posterior labels to the oracle."""
    (records, relations), (terms, keys) = population(n), MODELS[name]
    data, relation = records if data is None else data, relations[kind]
    model = hb.MixedModel(f"y ~ x + {terms}", data, relations=dict.fromkeys(keys, relation), **options)
    K = relation if kind == "covariance" else relation.relationship() if kind == "pedigree" else relation.to_frame()

    def dense(columns, order):
        terms = {}
        for group, effects in columns.items():
            levels = pd.Index(order[group]).astype(str)
            among = K.loc[levels, levels] if len(levels) == len(K) else np.eye(len(levels))
            roles = ["dam" if effect == "dam" else group for effect in effects]
            codes = [levels.str.removesuffix(".0").get_indexer(data[role].astype(str)) for role in roles]
            terms[group] = among, [(c, data.x if e == "x" else 1.0) for c, e in zip(codes, effects, strict=True)]
        weights = data.w if "weights" in options else None
        return DenseRelated(data.y, np.c_[np.ones(len(data)), data.x], terms, weights)

    return model, dense


def oracle_of(fit, dense):
    return dense({g: list(u.columns) for g, u in fit.random.items()}, {g: u.index for g, u in fit.random.items()})


def assert_matches(fit, oracle, restricted=True):
    want = oracle.solve(fit.cov, fit.sigma, restricted)
    assert_allclose(fit.loglik, want["loglik"], atol=1e-7)
    assert_allclose(fit.fixed, want["beta"], atol=1e-8)
    assert_allclose(fit.vcov, want["vcov"], atol=1e-8)
    for group in fit.random:
        assert_allclose(fit.random[group].to_numpy().ravel(), want["random"][group], atol=1e-7)
        assert_allclose(fit.random_se[group].to_numpy().ravel() ** 2, want["pev"][group], atol=1e-7)
    fitted = oracle.X @ want["beta"] + sum(Z @ want["random"][group] for group, Z in oracle.Z.items())
    assert_allclose(fit.predict(), fitted, atol=1e-7)
    return fitted


def nearby(cov, generator):
    """Covariances a little way off that keep each zero between independent effects."""
    moved = {}
    for group, G in cov.items():
        G = G.to_numpy()
        turn = np.eye(len(G)) + 0.01 * generator.normal(size=G.shape) * (G != 0)
        moved[group] = turn @ G @ turn.T + 1e-4 * np.diag(generator.random(len(G)))
    return moved
