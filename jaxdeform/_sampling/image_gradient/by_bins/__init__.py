"""The route for narrow groups, where a sort of all the samples would be most of the work.

`lists` puts each sample in the list of its tile. A block of `kernels` then takes one list, sorts it
into `buckets` in shared memory, and adds those up in `walk`. `seams` finishes the pixels between
tiles. Every sum is in float32 and in a fixed order, however far the samples have moved.
"""
