"""Weighted curves and tables that describe the cohort."""
