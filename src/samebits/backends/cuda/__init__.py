"""The CUDA back end: PyTorch for memory and graphs, Triton for every kernel."""
