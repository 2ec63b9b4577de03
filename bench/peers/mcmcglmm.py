"""MCMCglmm (R): one unthinned chain, with the parameter-expanded priors that help it mix."""

from bench.case import Job

_SAMPLE = """function(data, response, fixed, effects, groups, warmup, draws, ...) {
  data[groups] <- lapply(data[groups], factor)
  random <- reformulate(ifelse(effects == "1", groups, sprintf("us(1 + %s):%s", effects, groups)))
  sizes <- vapply(effects, function(e) 1 + length(all.vars(reformulate(e))), 1, USE.NAMES = FALSE)
  scale <- var(data[[response]])
  G <- lapply(sizes, function(k) list(V = diag(k), nu = k, alpha.mu = rep(0, k), alpha.V = scale * diag(k)))
  prior <- list(R = list(V = scale, nu = 0.002), G = setNames(G, paste0("G", seq_along(G))))

  run <- function() {
    set.seed(1)
    MCMCglmm::MCMCglmm(reformulate(fixed, response), random, data = data, prior = prior,
                       nitt = warmup + draws, burnin = warmup, thin = 1, verbose = FALSE, DIC = FALSE)
  }
  sds_and_correlations <- function(row) {
    blocks <- split(row, rep(seq_len(length(sizes) + 1), c(sizes^2, 1)))
    unlist(lapply(blocks, function(block) {
      cov <- matrix(block, sqrt(length(block)))
      c(sqrt(diag(cov)), cov2cor(cov)[upper.tri(cov)])
    }))
  }
  figures <- function(fit) {
    list(draws = list(cbind(unclass(fit$Sol), t(apply(fit$VCV, 1, sds_and_correlations)))))
  }
  list(run, figures)
}"""


def sample(warmup, draws):
    return Job("MCMCglmm", _SAMPLE, ["MCMCglmm"], {"warmup": warmup, "draws": draws})
