"""A long mixed load on a disaggregated deployment, with faults. `make soak` runs it."""
