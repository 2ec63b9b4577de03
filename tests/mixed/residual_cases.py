"""Models with structured residuals, each with its simulation and its dense oracle."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

import hbcore as hb
from tests.oracles.relations import random_parents, tabular
from tests.oracles.residuals import Dense, residual_covariance, term_loadings

TRAITS = ["p", "q", "r"]
N_ANIMALS = 60
SIRES, DAMS = random_parents(np.random.default_rng(0), N_ANIMALS, window=8)
PEDIGREE, A = hb.Pedigree(np.arange(N_ANIMALS) + 1, SIRES + 1, DAMS + 1), tabular(SIRES, DAMS)


@dataclass
class Case:
    t: int
    terms: dict[str, bool]  # whether each grouping column has a slope
    options: dict = field(default_factory=dict)
    missing: float = 0.0
    phi: float = 0.6

    @property
    def formula(self):
        response = "p" if self.t == 1 else f"cbind({', '.join(TRAITS[: self.t])})"
        return f"{response} ~ x" + "".join(f" + ({'x' if slope else 1} | {g})" for g, slope in self.terms.items())

    def model(self, table, **more):
        return hb.MixedModel(self.formula, table, **self.options, **more)

    def table(self, generator, n=132):
        subject = np.arange(n) // 6
        table = pd.DataFrame({"x": generator.normal(size=n), "w": generator.uniform(0.5, 2, n), "subject": subject})
        table["day"] = generator.choice([1, 1, 1, 2, 3], n).cumsum()
        table["when"] = generator.uniform(0.2, 1.5, n).cumsum()
        table["rater"], table["sex"] = generator.permutation(n) % 12, subject % 2
        table["site"], table["animal"] = generator.permutation(n) % 3, N_ANIMALS - np.arange(n) % 44
        return table.sample(frac=1, random_state=generator, ignore_index=True)

    def parts(self, table, covariances, residuals, phi):
        terms = []
        for (name, slope), covariance in zip(self.terms.items(), covariances, strict=True):
            codes = table[name].to_numpy() - (name == "animal")
            among = A if name == "animal" else np.eye(codes.max() + 1)
            Z = np.c_[np.ones(len(table)), table.x][:, : 1 + slope]
            terms.append((term_loadings(codes, Z, self.t, len(among)), np.kron(among, covariance)))
        by, weights = (table.get(self.options.get(key)) for key in ("variance_by", "weights"))
        serial = [table[name].to_numpy() for name in self.options.get("ar1", ())]
        groups = np.zeros(len(table), int) if by is None else by.to_numpy()
        weights = None if weights is None else weights.to_numpy()
        return terms, residual_covariance(residuals, groups, phi, *serial, weights=weights)

    def dense(self, table, *parameters):
        Y, X = table[TRAITS[: self.t]].to_numpy(), np.c_[np.ones(len(table)), table.x]
        return Dense(Y, X, *self.parts(table, *parameters))

    def n_groups(self, table):
        return table[self.options["variance_by"]].nunique() if "variance_by" in self.options else 1

    def respond(self, table, generator, beta, *parameters):
        """Returns the table with responses, and the effects."""
        terms, R = self.parts(table, *parameters)
        effects = [np.linalg.cholesky(G) @ generator.normal(size=len(G)) for _, G in terms]
        y = np.linalg.cholesky(R) @ generator.normal(size=len(R))
        y += sum(Z @ u for (Z, _), u in zip(terms, effects, strict=True))
        Y = y.reshape(self.t, -1).T + np.c_[np.ones(len(table)), table.x] @ beta.reshape(self.t, 2).T
        lost = generator.random(Y.shape) < self.missing
        lost[np.arange(len(Y)), generator.integers(self.t, size=len(Y))] = False
        return table.assign(**dict(zip(TRAITS, np.where(lost, np.nan, Y).T, strict=False))), effects

    def simulate(self, seed=0):
        generator = np.random.default_rng(seed)
        table = self.table(generator)
        covariances = [0.3 + 1.2 * np.eye(self.t * (1 + slope)) for slope in self.terms.values()]
        residuals = np.array([(0.4 + 0.3 * g) * (np.eye(self.t) + 0.6) for g in range(self.n_groups(table))])
        return self.respond(table, generator, np.ones(2 * self.t), covariances, residuals, self.phi)[0]

    def unpack(self, table, values):
        """From the order of `fit.components`: each matrix's variances, then its covariances."""
        values, matrices = list(values), []
        for k in [self.t * (1 + slope) for slope in self.terms.values()] + [self.t] * self.n_groups(table):
            upper = np.diag([values.pop(0) for _ in range(k)])
            upper[np.triu_indices(k, 1)] = [values.pop(0) for _ in range(k * (k - 1) // 2)]
            matrices.append(upper + np.triu(upper, 1).T)
        return matrices[: len(self.terms)], np.array(matrices[len(self.terms) :]), values[0] if values else 0.0


DAYS, RELATED = {"ar1": ("day", "subject")}, {"relations": {"animal": PEDIGREE}}
CASES = {
    "three traits, no groups": Case(3, {}, missing=0.3),
    "two traits, crossed": Case(2, {"subject": False, "rater": False}, {"weights": "w"}, missing=0.3),
    "two traits, slopes": Case(2, {"subject": True}, missing=0.2),
    "two traits, pedigree": Case(2, {"animal": False, "rater": False}, RELATED, missing=0.3),
    "two traits by group": Case(2, {"subject": False}, {"variance_by": "site"}, missing=0.15),
    "by group": Case(1, {"subject": True, "rater": False}, {"variance_by": "site", "weights": "w"}),
    "negative ar1": Case(1, {"subject": True}, DAYS, phi=-0.5),
    "ar1 across levels": Case(1, {"animal": False, "rater": True}, DAYS | RELATED),
    "continuous ar1 by group": Case(1, {"rater": False}, {"ar1": ("when", "subject"), "variance_by": "site"}),
    "two traits, ar1": Case(2, {"rater": False}, DAYS | {"variance_by": "sex", "weights": "w"}),
}
