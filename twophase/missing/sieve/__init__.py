"""Semiparametric maximum likelihood: models of the whole cohort, measured or not."""
