"""Helpers for particular kinds of model."""
