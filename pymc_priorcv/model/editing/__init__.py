"""A user's model with other priors in it: keys, families, copies and Bambi."""
