"""Sorts samples into buckets by counting, first by zone and then by cell.

A plane is one group of one image, and its cells are cut into `zones`. `chunks` sorts each chunk of
a plane's samples by zone, which gives the chunk a run for each. A block of `kernels` then takes a
zone's `runs` from all the chunks, and its `sorter` orders them by cell. Both sort with
`counters` in shared memory.
"""
