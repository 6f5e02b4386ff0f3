"""The bundled MNIST, and readers for your own data sets and handwriting."""

from tinyq.data.dataset import Dataset
from tinyq.data.handwriting import read_digit
from tinyq.data.readers import load, mnist

__all__ = ["Dataset", "load", "mnist", "read_digit"]
