"""Regression models for two-phase data."""
