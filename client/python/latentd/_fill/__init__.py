"""`Cache.fill`, in one process, on one node and on several."""
