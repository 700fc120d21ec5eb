"""Tasks, their generators and their loaders. Nothing here imports torch."""
