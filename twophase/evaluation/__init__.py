"""How well scores and risks predict, estimated for the whole cohort from a two-phase sample."""
