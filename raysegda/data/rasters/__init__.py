"""Images of any depth and size. Pillow decodes ordinary photos, and GDAL the rest, by windows."""

from raysegda.data.rasters.base import Header, Raster, Window
from raysegda.data.rasters.opening import header_of, load_raster, open_raster, read_image

__all__ = ["Header", "Raster", "Window", "header_of", "load_raster", "open_raster", "read_image"]
