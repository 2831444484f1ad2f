"""Finds out whether an OpenAI-compatible server gives the same tokens and logprobs every time."""
