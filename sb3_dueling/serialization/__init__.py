"""Saved models: the archive, its format versions and their migrations."""
