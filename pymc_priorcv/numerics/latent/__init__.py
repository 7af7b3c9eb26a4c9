"""Latent Gaussian models as arrays. A leading axis runs over *nodes*: values of the other parameters."""
