"""What runs: executables, their buffers, and plans that chain them."""
