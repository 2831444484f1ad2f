"""The one loop that drives the core and a runner, and the way in and out of it."""
