"""Compiles Python to machine code for the host processor. Nothing in this package is specific to attention."""
