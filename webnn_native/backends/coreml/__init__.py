"""Core ML: an ML Program for the Apple GPU and Neural Engine."""
