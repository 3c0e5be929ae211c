"""Models as netCDF files."""
