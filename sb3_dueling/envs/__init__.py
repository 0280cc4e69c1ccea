"""Environment preprocessing, inspection and validation."""
