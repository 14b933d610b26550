"""The Hopper kernel family: warp-specialized Gluon kernels for sm_90."""
