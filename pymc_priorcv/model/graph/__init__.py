"""PyTensor graphs: substituting in them, telling them apart, and evaluating them."""
