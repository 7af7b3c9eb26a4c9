"""Watanabe's expansion of cross-validation: the tensors A, B and C, and from them WAICR and WAICRS."""
