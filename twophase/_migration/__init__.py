"""The reader of each earlier format. Importing one registers it."""
