"""What designs, estimators and fits declare about themselves, so that nothing has to be guessed."""
