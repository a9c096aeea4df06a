"""`Cache.capture`: from a model and its data to a dataset of activations."""
