"""Ways to score candidates: by the expansion, by reweighting a few fits, or by one fit each."""
