"""The separable fit: an estimator of its own, and the first step of the default. Start at `estimator`."""
