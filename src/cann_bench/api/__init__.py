"""The public functions. Each passes its named tensors and a `ProblemBuilder` to `runtime`."""
