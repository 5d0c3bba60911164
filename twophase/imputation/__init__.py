"""Using the whole cohort: multiple imputation, and raking on imputed influence."""
