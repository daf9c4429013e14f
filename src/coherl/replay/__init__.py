"""Sampling on the device, from a dataset or the online replay. Importing this does not load JAX."""

from coherl.batch import Batch
from coherl.data.arrays import from_arrays
from coherl.data.dataset import Dataset, load

__all__ = ["Batch", "Dataset", "from_arrays", "load"]
