"""Raking on predicted influence."""
