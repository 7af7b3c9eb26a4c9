"""What users ask: each question gets scores, and lays them out as a dataset."""
