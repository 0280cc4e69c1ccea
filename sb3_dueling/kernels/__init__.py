"""Layers and replay of recorded operators. Nothing here knows of reinforcement learning."""
