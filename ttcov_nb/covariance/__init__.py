"""Covariances as sums of terms, and solving and conditioning with them."""
