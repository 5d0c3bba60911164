"""Estimates pooled over completed data sets."""
