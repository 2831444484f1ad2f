"""Where KV goes when the pool evicts it: host memory, then disk."""
