"""The integration with the RL Zoo. No module here imports the zoo at top level, so either may be imported first."""
