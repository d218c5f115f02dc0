"""RoIAlign, and deformable RoI pooling."""
