"""Windows as rows: PaddlePaddle's BlockExpand, its sequence form, and its transpose."""
