"""Checks of assumptions, and their report."""
