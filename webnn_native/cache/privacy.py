"""Keeps the cache to its user: entries hold weights, and code that the runtimes trust.

Windows has no modes. There a folder that is made with `PRIVATE` gets an access list for its owner alone.
"""

import errno
import os
import stat
import sys
from pathlib import Path

PRIVATE = 0o700


def own_name(folder: Path) -> Path:
    """`folder`, or a name beside it if another user has taken that one."""
    if sys.platform == "win32" or not os.path.lexists(folder) or _is_ours(folder):
        return folder
    return folder.with_name(f"{folder.name}-{os.geteuid()}")


def make_private(folder: Path) -> None:
    """Shuts others out of a folder that exists. Raises `OSError` if that cannot be done."""
    if sys.platform == "win32":
        return
    if folder.stat().st_mode & 0o077 and _is_ours(folder):
        folder.chmod(PRIVATE)
    if folder.stat().st_mode & 0o077 or not _is_ours(folder):  # Some file systems ignore owners and modes.
        raise PermissionError(errno.EACCES, "it cannot be made private to this user", str(folder))


def seal(folder: Path) -> None:
    """Makes a new entry's files read-only, whatever modes the runtimes gave them."""
    if sys.platform != "win32":
        for path in folder.rglob("*"):
            path.chmod(PRIVATE if path.is_dir() else stat.S_IRUSR)


def only_we_could_write(folder: Path) -> bool:
    """A link could lead anywhere, so an entry with one fails too."""
    if sys.platform == "win32":
        return True
    statuses = map(Path.lstat, (folder, *folder.rglob("*")))
    return all(s.st_uid == os.geteuid() and not s.st_mode & 0o022 and not stat.S_ISLNK(s.st_mode) for s in statuses)


def _is_ours(path: Path) -> bool:
    """A link has to be ours, and so does what it leads to."""
    try:
        return sys.platform == "win32" or path.lstat().st_uid == path.stat().st_uid == os.geteuid()
    except OSError:
        return False
