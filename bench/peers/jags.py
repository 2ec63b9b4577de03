"""JAGS through rjags: one chain with the default modules. Its time includes building the model, as ours does."""

from bench.case import Job

_SAMPLE = """function(table, code, data, monitored, warmup, draws, ...) {
  run <- function() {
    seed <- list(.RNG.name = "base::Mersenne-Twister", .RNG.seed = 1)
    model <- rjags::jags.model(textConnection(code), data, seed, n.adapt = 0, quiet = TRUE)
    update(model, warmup, progress.bar = "none")
    rjags::adapt(model, 0, end.adaptation = TRUE)
    rjags::jags.samples(model, monitored, draws, progress.bar = "none")
  }
  columns <- function(x) t(matrix(x, ncol = draws))
  list(run, function(fit) list(draws = list(do.call(cbind, lapply(fit[monitored], columns)))))
}"""


def sample(problem, warmup, draws):
    arguments = {
        "code": f"model {{\n{problem.jags}\n}}",
        "monitored": problem.monitored,
        "warmup": warmup,
        "draws": draws,
    }
    return Job("JAGS", _SAMPLE, ["rjags"], arguments, warm_up=False)
