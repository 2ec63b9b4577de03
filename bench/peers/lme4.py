"""lme4 (R), with its defaults."""

from bench.case import Job

_FIGURES = """function(fit) {
  converged <- fit@optinfo$conv$opt == 0 && is.null(fit@optinfo$conv$lme4$code)
  setNames(list(as.numeric(logLik(fit)), converged), c(if (lme4::isREML(fit)) "reml" else "ml", "converged"))
}"""

_FIT = f"""function(data, formula, family = "gaussian", ...) {{
  formula <- as.formula(formula)
  run <- function() if (family == "gaussian") lme4::lmer(formula, data) else lme4::glmer(formula, data, family)
  list(run, {_FIGURES})
}}"""

_REFIT = f"""function(data, formula, ...) {{
  first <- lme4::lmer(as.formula(formula), data)
  list(function() lme4::refit(first, data$new_response), {_FIGURES})
}}"""

FIT = Job("lme4", _FIT, ["lme4"])
REFIT = Job("lme4", _REFIT, ["lme4"])
