"""Recipes in the RL Zoo's YAML format; installed as ``sb3_dueling.hyperparams``."""
