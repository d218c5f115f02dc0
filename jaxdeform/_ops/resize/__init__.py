"""torch's `interpolate`."""
