"""Passes that find things out, and change nothing."""
