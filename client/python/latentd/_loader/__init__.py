"""Loaders, from their options to the batches that they yield."""
