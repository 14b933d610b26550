"""Micro-kernels: all of the vector code, written once for every vector width."""
