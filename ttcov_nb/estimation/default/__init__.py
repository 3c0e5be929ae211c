"""The default estimator, ``method="regularized"``, on samples without gaps. Start at `estimator`."""
