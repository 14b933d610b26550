"""The records that a plan fills and kernels read, and views of the matrices in scratch memory."""
