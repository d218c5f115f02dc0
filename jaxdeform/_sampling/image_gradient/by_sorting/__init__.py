"""The route for any call: XLA sorts all the samples by cell, and each pixel gathers its own."""
