"""The table of shapes, the cache groups, and how a device's memory is divided."""
