"""The run record: the only link between training and looking. Nothing here imports torch."""
