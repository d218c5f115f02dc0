"""torch's `grid_sample`, channels last."""
