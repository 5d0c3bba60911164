"""Semiparametric maximum likelihood for two-phase data."""
