"""The W3C WebNN API for Python, on native runtimes.

The names in `__all__` are the public API. Submodules are private, and may change in any release. Each name is
imported when it is first used, so a program pays only for what it needs.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
