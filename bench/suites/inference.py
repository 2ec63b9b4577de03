"""Inference after a fit: the parametric bootstrap, and Satterthwaite's tests with the fit that they need."""

import hbcore as hb
from bench.case import OURS, Case, Job, Target
from bench.problems import REAL, WARM_UP

_BOOT_MER = """function(data, formula, ...) {
  fit <- lme4::lmer(as.formula(formula), data)
  values <- function(m) c(lme4::fixef(m), sigma(m), lme4::getME(m, "theta"))
  run <- function() suppressWarnings(suppressMessages(lme4::bootMer(fit, values, nsim = 1000, seed = 1)))
  list(run, function(found) as.list(setNames(quantile(found$t[, 2], c(0.025, 0.975)), c("lower", "upper"))))
}"""

_LMER_TEST = """function(data, formula, ...) {
  run <- function() coef(summary(lmerTest::lmer(as.formula(formula), data)))
  list(run, function(table) list(df_first = table[1, "df"], df_second = table[2, "df"]))
}"""


def bootstrap(data, formula, **_):
    fit = hb.MixedModel(formula, data).fit()
    return lambda: fit.confint(method="bootstrap", rng=1), lambda table: table[["lower", "upper"]].iloc[1].to_dict()


def satterthwaite(data, formula, **_):
    def figures(table):
        return {"df_first": table.df.iloc[0], "df_second": table.df.iloc[1]}

    return lambda: hb.MixedModel(formula, data).fit().tests(), figures


CASES = [
    Case(
        "bootstrap-sleepstudy",
        REAL["sleepstudy"].inputs(),
        [Job(OURS, bootstrap), Job("lme4", _BOOT_MER, ["lme4"], warm_up=False)],
        [Target(50, "lme4")],
    ),
    Case(
        "satterthwaite-insteval",
        REAL["insteval"].inputs(),
        [Job(OURS, satterthwaite), Job("lmerTest", _LMER_TEST, ["lmerTest"])],
        [Target(10, "lmerTest")],
        warm_up=WARM_UP.inputs(),
    ),
]
