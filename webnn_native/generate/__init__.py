"""Text in and text out, on top of the token ids of `decoding`."""
