"""The `graphsync` command."""
