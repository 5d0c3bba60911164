"""Estimators that model the expensive variables of those who were not measured."""
