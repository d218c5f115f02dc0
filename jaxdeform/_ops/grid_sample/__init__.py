"""torch's `grid_sample`, channels last, and the ops that take a flow: `warp` and `splat`."""
