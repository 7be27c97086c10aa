"""Apple's Core AI: the system's from macOS 27, and elsewhere the CPU runtime in its Python package."""
