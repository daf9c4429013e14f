"""Stored play: fixed datasets, the online ring, and sampling from both. Importing this does not load JAX."""

from coherl.batch import Batch
from coherl.replay.dataset import Dataset, load

__all__ = ["Batch", "Dataset", "load"]
