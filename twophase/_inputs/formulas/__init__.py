"""R-style formulas: from their text to a matrix of covariates."""
