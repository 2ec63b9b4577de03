"""lme4 (R), with its defaults."""

from bench.case import Job

_FIGURES = """function(fit) {
  list(reml = as.numeric(logLik(fit)), converged = fit@optinfo$conv$opt == 0 && is.null(fit@optinfo$conv$lme4$code))
}"""

_FIT = f"""function(data, formula, ...) {{
  list(function() lme4::lmer(as.formula(formula), data), {_FIGURES})
}}"""

_REFIT = f"""function(data, formula, ...) {{
  first <- lme4::lmer(as.formula(formula), data)
  list(function() lme4::refit(first, data$new_response), {_FIGURES})
}}"""

FIT = Job("lme4", _FIT, ["lme4"])
REFIT = Job("lme4", _REFIT, ["lme4"])
