"""The semantics of a call, independent of any back end: its tensors, sizes, validation, formats and score functions."""
