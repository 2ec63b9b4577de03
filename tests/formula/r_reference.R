# Writes r_reference.json beside this file: `Rscript r_reference.R`, run here with R 4.5.3 and jsonlite.
library(splines)
set.seed(1)
make <- function(n, spread) data.frame(
  y = round(rnorm(n), 2), x = round(spread * rnorm(n), 2), z = round(runif(n, 1, 9), 2),
  a = rep_len(c("p", "q", "r"), n), b = sample(rep_len(c("u", "v"), n)), k = sample(rep_len(c(2, 5, 10, 11), n))
)
data <- make(14, 1)
new <- make(4, 4)  # reaches past the training range
data$m <- replace(data$z, c(2, 5, 9), NA)
new$m <- c(NA, 2, 3, NA)
data$tied <- c(rep(0, 8), 1:6)
data$ends <- c(rep(0, 5), 2, 3, rep(7, 7))
new$tied <- new$ends <- c(0, 0.5, 6, 9)
data$half <- c(0.15, 0.25, 0.35, 0.45, 0.55, 0.65, -0.15, 2.675, 1.005, 0.285, 1234.565, 15, 25, -2.5)
new$half <- c(1.015, 0.05, 250, 1e15 + 0.5)
dummy <- lme4::dummy
contr.sdif <- MASS::contr.sdif
formulas <- paste("y ~", c(
  "a * b", "b + a:b", "a:b", "0 + a:b", "0 + x + a + b", "x:a + z:b - 1", "a/b/x", "x + b %in% a", "(a + b + x)^2 - a:b",
  "(x + z) * b", "a:x + a:b", "x:z + b + -1 + 1", "(x > 0) * b", "factor(k) + I(-z^2) + I(2^-x^2) + I(z %% 2 - z %/% 2 * 3)",
  "log(z, 2) + sqrt(z) + pmax(x, 0) + ifelse(a == 'p' | !x > 0 & k %in% c(2, 10:11), z, -1)",
  "C(factor(a), contr.sum) * x", "C(factor(k), contr.helmert)", "C(factor(k), contr.poly)",
  "C(factor(a), contr.treatment(3, base = 2))", "relevel(factor(a), ref = 'q')", "factor(a, levels = c('r', 'p', 'q'))",
  "scale(x) + scale(z, center = FALSE) + scale(k, scale = FALSE)", "poly(x, 3):b", "poly(x, 2, raw = TRUE)",
  "bs(x, df = 5)", "bs(x, knots = c(0, 0.5), degree = 2, intercept = TRUE)", "bs(z, degree = 1, Boundary.knots = c(0, 10))",
  "ns(x, df = 3)", "ns(x, 1)", "ns(x, df = 4, intercept = TRUE)", "ns(x, knots = 0, Boundary.knots = c(-1, 1))",
  "ns(tied, 4)", "bs(tied, 7)", "ns(ends, 5)", "ns(tied, 4, Boundary.knots = c(0, 5))", "splines::ns(z, knots = seq(4, 6, by = 2))",
  "round(half) + round(half, 1) + round(half, 2) + round(half, -1) + signif(half, 2)",
  "cut(z, c(0, 4.25, 6, Inf))", "cut(k, c(2, 5, 10, 11), include.lowest = TRUE)", "cut(k, c(2, 10, 11), right = FALSE, include.lowest = TRUE)",
  "cut(z, seq(0, 9, 3), labels = FALSE)", "cut(k, c(0, 3, 10, 20), labels = c('low', 'mid', 'high'), ordered_result = TRUE)",
  "ordered(k) * x", "as.ordered(a)", "factor(a, levels = c('r', 'p', 'q'), ordered = TRUE)", "C(ordered(a), contr.sum)",
  "factor(k, labels = c('d', 'c', 'b', 'a'))", "factor(k, labels = 'L')", "factor(k, c(2, 5, 10, 11), c('u', 'w', 'u', 'v'))",
  "is.na(m) + ifelse(is.na(m), 0, log(m))", "I(!is.na(m) & m > 5) + I(is.na(m) | m > 6)", "ifelse(is.na(m), x, m):b",
  "dummy(a)", "dummy(a, 'q'):x", "dummy(k, c('10', '2'))", "xor(x > 0, z > 5)",
  "C(factor(k), contr.sdif) * x", "C(factor(a), MASS::contr.sdif(3))", "C(factor(k), contr.SAS)",
  "C(factor(a), contr.treatment, 2)", "C(factor(k), contr.treatment, 2)", "C(factor(k), contr.poly, 1) * b",
  "C(factor(k), contr.treatment, base = 3)", "C(factor(b), c(-1, 1) / 2)", "C(factor(a), -contr.sum(3) / 2)", "C(factor(k), c(3, -1, -1, -1))",
  "C(factor(k), c(3, -1, -1, -1), 1)", "C(factor(a), cbind(u = c(1, 0, -1), v = c(1, -2, 1))) * x",
  "C(factor(k), matrix(c(1, 0, 0, 1, -1, 0, 2, 2), ncol = 2, byrow = TRUE))"
))
cases <- lapply(formulas, function(formula) suppressWarnings({
  fit <- lm(as.formula(formula), data)
  right <- delete.response(terms(fit))
  fresh <- model.matrix(right, model.frame(right, new, xlev = fit$xlevels), contrasts.arg = fit$contrasts)
  sprintf("%s: %s", jsonlite::toJSON(formula, auto_unbox = TRUE),
          jsonlite::toJSON(t(unname(rbind(model.matrix(fit), fresh))), digits = I(11)))
}))
# What R learns again from new rows, or where it drops rows, is compared on the training rows alone.
training <- sapply(paste("y ~", c(
  "cut(z, 3)", "cut(x, quantile(x, 0:3 / 3), include.lowest = TRUE)", "ifelse(is.na(m), mean(m, na.rm = TRUE), m)",
  "ifelse(is.na(m), 0, scale(m))", "is.na(x) + I(is.na(z) + m)", "I(is.na(x) | x > 0 & m > 5)"
)), function(formula) t(unname(model.matrix(lm(as.formula(formula), data)))[, ]), simplify = FALSE)
labels <- sapply(c(
  "cut(z, 3)", "cut(z * 1e4, 2)", "cut(z, c(0, 5.001, 5.2, 9), right = FALSE, include.lowest = TRUE, dig.lab = 1)"
), function(call) levels(droplevels(eval(str2lang(call), data))), simplify = FALSE)
json <- function(value, ...) jsonlite::toJSON(value, ..., digits = I(17), na = "null")
writeLines(sprintf('{"training": %s,\n"labels": %s,\n"data": %s,\n"new": %s,\n"columns": {\n%s}}', jsonlite::toJSON(training, digits = I(11)),
                   json(labels), json(data, "columns"), json(new, "columns"), paste(cases, collapse = ",\n")), "r_reference.json")
