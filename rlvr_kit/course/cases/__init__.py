"""The cases that exercises are checked on, in one file for each notebook."""
