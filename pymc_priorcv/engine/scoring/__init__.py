"""One estimator over weighted points: criteria and estimates, each with an error and a status."""
