"""The paper's estimators, and the selection of their ranks and penalties. Start at `estimator`."""
