"""SciPy's spline interpolation."""
