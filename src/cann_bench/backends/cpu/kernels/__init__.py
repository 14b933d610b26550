"""The algorithms, as portable loops around the micro-kernels. Start with `forward`."""
