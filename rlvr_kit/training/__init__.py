"""The only part of the kit that imports torch, transformers and trl."""
