"""Moving the KV of a prompt from the worker that computed it to the one that goes on from it."""
