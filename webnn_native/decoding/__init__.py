"""Generating text: one sequence of a language model, with its KV cache kept between calls."""
