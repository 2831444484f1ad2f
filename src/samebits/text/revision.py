"""The revision of this package's behavior. It has no imports, so that start-up need not load llguidance."""

# Increment it when a change in `samebits.text` can change a prompt's token ids or a grammar's masks.
# tests/text/test_revision.py pins a digest of some of them for each value.
TEXT_REVISION = 1
