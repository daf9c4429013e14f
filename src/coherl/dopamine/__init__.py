"""Dopamine's files and names. Nothing here imports Dopamine or JAX."""
