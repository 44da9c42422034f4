"""Toys, images and tables, and the prepared store."""

from fmlab.datasets.dataset import Dataset, Split
from fmlab.datasets.table_files import read_table
from fmlab.datasets.toys import TOYS

__all__ = ["TOYS", "Dataset", "Split", "read_table"]
