"""Writes a plan as StableHLO, and runs it again without the model's source."""
