"""Writes Core ML's ML Programs, in its Model Intermediate Language."""
