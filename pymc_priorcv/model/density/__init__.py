"""A model's log-density, split into prior and pointwise terms, with its derivatives."""
