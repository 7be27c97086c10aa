"""Writes graphs and models as files for other runtimes."""
