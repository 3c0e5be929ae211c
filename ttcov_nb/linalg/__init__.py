"""Kronecker products, dense factorizations and Krylov methods."""
