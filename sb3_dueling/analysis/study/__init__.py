"""Variants × envs × seeds, run through the zoo and compared with intervals."""
