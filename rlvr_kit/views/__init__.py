"""Figures and widgets. They read runs and never train."""
