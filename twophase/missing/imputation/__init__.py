"""Multiple imputation that is compatible with the analysis model."""
