"""Designs: how the measured subjects were chosen, and the variance that follows."""
