"""Folds as arrays: what each drops and predicts, and the error of a total over them."""
