"""Tensors into and out of the library's memory, on the host and on GPUs."""
