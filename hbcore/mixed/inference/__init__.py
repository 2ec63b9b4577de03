"""What an analysis asks of a fit: tests, marginal means, comparisons, intervals and shares of variance."""
