"""Load generation, for any OpenAI-compatible server and for an engine in this process."""
