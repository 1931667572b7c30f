"""`--auto` and `--check`, which run a script under the patches that patches.py lists."""
