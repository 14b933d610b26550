"""Dispatches a call to a back end, bypassing PyTorch's dispatcher where possible, and caches its plan."""
