# Writes r_reference.json beside this file: `Rscript r_reference.R`, run here with R 4.5.3 and jsonlite.
library(splines)
set.seed(1)
make <- function(n, spread) data.frame(
  y = round(rnorm(n), 2), x = round(spread * rnorm(n), 2), z = round(runif(n, 1, 9), 2),
  a = rep_len(c("p", "q", "r"), n), b = sample(rep_len(c("u", "v"), n)), k = sample(rep_len(c(2, 5, 10, 11), n))
)
data <- make(14, 1)
new <- make(4, 4)  # reaches past the training range
formulas <- paste("y ~", c(
  "a * b", "b + a:b", "a:b", "0 + a:b", "0 + x + a + b", "x:a + z:b - 1", "a/b/x", "x + b %in% a", "(a + b + x)^2 - a:b",
  "(x + z) * b", "a:x + a:b", "x:z + b + -1 + 1", "(x > 0) * b", "factor(k) + I(-z^2) + I(2^-x^2) + I(z %% 2 - z %/% 2 * 3)",
  "log(z, 2) + sqrt(z) + pmax(x, 0) + ifelse(a == 'p' | !x > 0 & k %in% c(2, 10:11), z, -1)",
  "C(factor(a), contr.sum) * x", "C(factor(k), contr.helmert)", "C(factor(k), contr.poly)",
  "C(factor(a), contr.treatment(3, base = 2))", "relevel(factor(a), ref = 'q')", "factor(a, levels = c('r', 'p', 'q'))",
  "scale(x) + scale(z, center = FALSE) + scale(k, scale = FALSE)", "poly(x, 3):b", "poly(x, 2, raw = TRUE)",
  "bs(x, df = 5)", "bs(x, knots = c(0, 0.5), degree = 2, intercept = TRUE)", "bs(z, degree = 1, Boundary.knots = c(0, 10))",
  "ns(x, df = 3)", "ns(x, 1)", "ns(x, df = 4, intercept = TRUE)", "ns(x, knots = 0, Boundary.knots = c(-1, 1))"
))
cases <- lapply(formulas, function(formula) suppressWarnings({
  fit <- lm(as.formula(formula), data)
  right <- delete.response(terms(fit))
  fresh <- model.matrix(right, model.frame(right, new, xlev = fit$xlevels), contrasts.arg = fit$contrasts)
  sprintf("%s: %s", jsonlite::toJSON(formula, auto_unbox = TRUE),
          jsonlite::toJSON(t(unname(rbind(model.matrix(fit), fresh))), digits = I(11)))
}))
writeLines(sprintf('{"data": %s,\n"new": %s,\n"columns": {\n%s}}', jsonlite::toJSON(data, "columns"),
                   jsonlite::toJSON(new, "columns"), paste(cases, collapse = ",\n")), "r_reference.json")
