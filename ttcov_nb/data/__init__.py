"""Blocks of samples, their cell statistics, and the dask backend."""
