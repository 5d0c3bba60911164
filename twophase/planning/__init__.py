"""Simulation, comparing designs, allocation, and the hand-off to the laboratory."""
