"""Estimators that users write: one function, or a class with a formula."""
