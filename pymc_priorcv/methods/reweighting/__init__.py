"""Score priors by reweighting the pooled draws of a few fits."""
