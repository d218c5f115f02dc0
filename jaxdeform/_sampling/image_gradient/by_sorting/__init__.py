"""The route for any call: the samples are sorted into `buckets`, and each pixel gathers its own.

Two kernels sort them, by `counting`. Where those do not suit the shapes, XLA's `radix` sort does.
"""
