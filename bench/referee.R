# Judges hbcore's estimates with lme4: `Rscript referee.R FOLDER`. See also referee.py.
folder <- commandArgs(TRUE)
suppressMessages(library(lme4))
invisible(Sys.setlocale("LC_COLLATE", "C"))  # so that factors have the same first level in both programs
attempt <- function(value) tryCatch(suppressMessages(suppressWarnings(value)), error = function(e) NA)
key <- function(names) {
  parts <- strsplit(gsub("[^[:alnum:]:]|\\[T\\.", "", names), ":")
  vapply(parts, function(part) paste(sort(part), collapse = ":"), "")
}

# lme4's theta for covariance matrices that may be singular.
theta_of <- function(job, columns) {
  unlist(lapply(seq_along(columns), function(i) {
    stated <- job$cov[[match(key(names(columns)[i]), key(names(job$cov)))]]
    places <- match(key(columns[[i]]), key(stated$names))
    cov <- stated$values[places, places, drop = FALSE]
    sd <- sqrt(pmax(diag(cov), 1e-300))
    parts <- eigen(cov / outer(sd, sd), symmetric = TRUE)
    root <- qr.R(qr(sqrt(pmax(parts$values, 0)) * t(parts$vectors), tol = 0))
    root <- sd * t(root * ifelse(diag(root) < 0, -1, 1))
    root[lower.tri(root, diag = TRUE)]
  }))
}

# lme4's determinant has the expected curvature of each row, and Laplace's approximation has the observed one.
to_observed <- function(state, family) {
  at <- function(step) family$dev.resids(state$resp$y, family$linkinv(state$resp$eta + step), state$resp$weights)
  curvature <- (16 * (at(0.02) + at(-0.02)) - at(0.04) - at(-0.04) - 30 * at(0)) / (24 * 0.02^2)
  half <- state$pp$Lambdat %*% state$pp$Zt %*% Diagonal(x = sqrt(pmax(curvature, 0)))
  as.numeric(determinant(tcrossprod(half) + Diagonal(nrow(half)))$modulus) - state$pp$ldL2()
}

judge <- function(job, data) {
  arguments <- list(as.formula(job$formula), data, weights = data$.weight)
  if (job$family == "gaussian") {
    control <- lmerControl(calc.derivs = FALSE, check.nobs.vs.nRE = "ignore", check.nobs.vs.nlev = "ignore")
    arguments <- c(arguments, REML = job$method == "reml", control = list(control))
    parsed <- do.call(lFormula, arguments)
    deviance <- do.call(mkLmerDevfun, parsed)
    own <- attempt(-2 * logLik(do.call(lmer, arguments)))
    fixed <- NULL
  } else {
    family <- if (job$family == "negative_binomial") MASS::negative.binomial(1 / max(job$dispersion, 1e-8))
              else get(job$family)(job$link)
    # At the default tolerance the conditional modes are rough, and the deviance is off by as much as 0.1.
    control <- glmerControl("nloptwrap", calc.derivs = FALSE, tolPwrss = 1e-13, check.nobs.vs.nRE = "ignore")
    parsed <- do.call(glFormula, c(arguments, family = list(family)))
    exact <- function(family) {
      deviance <- do.call(glmer, c(arguments, family = list(family), control = list(control), devFunOnly = TRUE))
      canonical <- job$link == "logit" || job$family == "poisson"
      state <- environment(deviance)
      function(point) {
        value <- deviance(point)
        if (any(state$resp$mu < 3e-16 & state$resp$y > 0)) stop("lme4 has cut off a mean, so its value is too high")
        if (canonical) value else value + to_observed(state, family)
      }
    }
    deviance <- attempt(exact(family))
    rough <- glmerControl("nloptwrap", calc.derivs = FALSE, check.nobs.vs.nRE = "ignore")
    fit <- attempt(if (job$family == "negative_binomial") glmer.nb(as.formula(job$formula), data, control = rough)
                   else do.call(glmer, c(arguments, family = list(family), control = list(rough))))
    own <- attempt(exact(family(fit))(unlist(getME(fit, c("theta", "fixef")))))
    fixed <- attempt(job$fixed$values[match(key(colnames(parsed$X)), key(job$fixed$names))])
  }
  point <- attempt(c(theta_of(job, parsed$reTrms$cnms), fixed))
  at_ours <- attempt(deviance(point))
  units <- c(pmax(abs(head(point, length(point) - length(fixed))), 0.1), job$fixed$se[seq_along(fixed)]) / 20
  onwards <- attempt(minqa::bobyqa(
    point / units, function(z) deviance(z * units),
    control = list(rhobeg = 0.5, rhoend = 1e-3, maxfun = 100 + 20 * length(point))
  )$fval)
  -c(own, at_ours, onwards) / 2
}

jobs <- jsonlite::fromJSON(file.path(folder, "jobs.json"), simplifyDataFrame = FALSE)
for (i in seq_along(jobs)) {
  data <- read.csv(file.path(folder, paste0(i - 1, ".csv")))
  cat(sub("NA", "nan", sprintf("%.10f", rep_len(attempt(judge(jobs[[i]], data)), 3))), "\n")
}
