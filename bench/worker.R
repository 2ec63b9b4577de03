# Times one R job in a process of its own: `Rscript worker.R REQUEST RESULT`. See also worker.py.

resident_bytes <- function(field) {
  1024 * as.numeric(gsub("\\D", "", grep(field, readLines("/proc/self/status"), value = TRUE)))
}

start_memory_gauge <- function() {
  if (!file.exists("/proc/self/status")) return(function() NULL)
  cat("5", file = "/proc/self/clear_refs")
  before <- resident_bytes("VmRSS")
  function() resident_bytes("VmHWM") - before
}

prepare <- function(request, inputs) {
  data <- if (!is.null(inputs$data)) read.csv(inputs$data, stringsAsFactors = TRUE, check.names = FALSE)
  do.call(eval(str2lang(request$prepare), globalenv()), c(list(data), inputs$arguments))
}

measure <- function(request) {
  for (package in request$requires) {
    if (!requireNamespace(package, quietly = TRUE)) return(list(missing = package))
  }
  if (!is.null(request$warm_up)) prepare(request, request$warm_up)[[1]]()
  job <- prepare(request, request$inputs)
  gc()
  added_memory <- start_memory_gauge()
  times <- c()
  while (!length(times) || (sum(times) < request$repeat_for && length(times) < request$most_repeats)) {
    start <- Sys.time()
    result <- job[[1]]()
    times <- c(times, as.numeric(Sys.time()) - as.numeric(start))
    if (length(times) == 1) memory <- added_memory()
  }
  list(seconds = min(times), memory = memory, repeats = length(times), figures = job[[2]](result))
}

paths <- commandArgs(trailingOnly = TRUE)
if (requireNamespace("jsonlite", quietly = TRUE)) {
  outcome <- measure(jsonlite::fromJSON(paths[1]))
  jsonlite::write_json(outcome, paths[2], auto_unbox = TRUE, digits = NA, null = "null", na = "null")
} else {
  writeLines('{"missing": "jsonlite"}', paths[2])
}
