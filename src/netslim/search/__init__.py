"""Trying many prunings of one model: `compress` and `sweep`."""
