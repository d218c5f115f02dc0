"""The matching of least total cost."""
