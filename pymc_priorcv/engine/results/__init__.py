"""Lay scores out as one labelled dataset, with the notes that belong to it."""
