"""Backends, a folder each, and what they share: selection, compilation with fallback, and export."""
