"""Text in, Verdict out. Nothing here imports torch."""
