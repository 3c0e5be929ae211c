"""Conversion between the user's arrays, xarray objects or pandas tables and the model's arrays (n, p, q, r)."""
