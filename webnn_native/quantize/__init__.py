"""Measures what a lower precision costs in error, and calibrates recipes that cost less."""
