"""The CPU back end. `docs/architecture.md` describes its arithmetic and its threads."""
