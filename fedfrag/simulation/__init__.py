"""Sites as processes on this machine: simulate and compare."""
