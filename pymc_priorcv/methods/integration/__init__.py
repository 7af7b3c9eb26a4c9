"""Score priors by integrating out the parameters that are Gaussian given the rest."""
