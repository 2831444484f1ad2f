"""Several workers as one server: the router, and the supervisor of local workers."""
