"""The portable kernel family, in plain Triton. It supports every call on every target."""
