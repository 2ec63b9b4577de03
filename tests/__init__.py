# A regular package, so that a stray `tests` installed by another project cannot shadow it.
