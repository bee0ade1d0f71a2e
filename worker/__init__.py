"""Running one step on a device."""
