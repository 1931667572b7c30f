"""`--auto`: the script runs once, on the chief, and the other workers share its steps."""
