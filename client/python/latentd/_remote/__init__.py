"""Datasets in a bucket or on a shared file system."""
