"""Pure state machines: no weights, clock, thread or socket."""
