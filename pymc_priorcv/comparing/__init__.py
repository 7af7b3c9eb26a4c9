"""Which model is better: by prediction (``compare``), and by evidence (``evidence/``)."""
