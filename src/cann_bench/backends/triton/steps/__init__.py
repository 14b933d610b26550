"""Device functions that the kernel families share.

A Gluon kernel can call a `triton.jit` function, but must choose the layout of every index vector. So a function here
takes the result of `tl.arange` as its parameter `lanes`, whose elements are tile indices, not a warp's lanes. A
function that is marked "Triton only" creates its own tensors, so a Gluon kernel cannot call it.
"""
