"""When and where the stages of an update run. No executor changes what they compute."""
