"""Gin text as plain values, and back. It needs no JAX, so reports can use it too."""
