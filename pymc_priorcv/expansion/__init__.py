"""Score priors from derivatives at the MLE: WAICR and WAICRS."""
