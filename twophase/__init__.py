"""Design and analysis of two-phase studies."""
