"""Passes that make a graph faster or smaller."""
