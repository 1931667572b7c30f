"""`--check`, which runs a ported script under the patches that patches.py lists."""
