"""The estimators, and the selection of their hyperparameters."""
