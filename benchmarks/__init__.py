"""Times the ops beside their peers on a GPU: `python -m benchmarks --help`."""
