"""Tokens to text and back: tokenizer, chat template, detokenizer and stops."""
