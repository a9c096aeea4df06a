"""Adapters for Accelerate, Lightning and Transformers."""
