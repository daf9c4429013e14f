"""Datasets on disk: their formats, selection, cache, checks and conversion."""
