"""The sealed prior, the posterior on top of it, and the priors that need no training."""
