"""The transpose of sampling: adds each sample's row of channels to the pixels around it.

It is the gradient to the image of every op that samples, and `splat`'s forward pass. A warp owns
one of the image's `tiles`. `lists` groups the samples by where they fall, `queue` hands a warp
those that touch its tile, and it adds them up as `products` on tensor cores, or `in_shared` memory.
`kernels` puts that together, and `parts` finishes crowded tiles. No float is added with an atomic,
so every run gives the same bits.
"""
