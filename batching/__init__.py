"""Groups, sorts, cuts and fills rows for the device, and hands each request its own rows back."""

from .batch import Batch
from .ragged import Ragged

__all__ = ["Batch", "Ragged"]
