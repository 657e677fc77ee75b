"""The `eagerly` command line."""
