"""Reads the images of a dataset's rows, and puts them into the prompts."""

from rl_core.data.images.placing import attach_images
from rl_core.data.images.rows import RowImages, column_images

__all__ = ["RowImages", "attach_images", "column_images"]
