"""Fused CPU kernels, compiled by Numba when this package is first imported and then cached on disk."""
