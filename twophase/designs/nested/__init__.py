"""Nested case-control sampling: who is eligible, the matched sets, and the weights."""
