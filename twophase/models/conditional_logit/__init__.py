"""Conditional logistic regression, and the Langholz-Borgan baseline hazard."""
