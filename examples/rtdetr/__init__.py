"""RT-DETRv2 in Flax NNX, with commands that detect and train. docs/detector.md is its guide."""
