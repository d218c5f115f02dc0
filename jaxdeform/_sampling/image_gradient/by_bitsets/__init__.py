"""The route for a decoder's few queries, which a bitset for each tile can name."""
