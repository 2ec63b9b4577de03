"""One adapter for each program. Each imports its program inside the job, so that a missing one costs nothing."""
