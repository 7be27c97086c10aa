"""The peak of this process's private memory. Another process watches it, because runtimes build holding the GIL."""

import os
import subprocess
import sys
import threading
from typing import Self

import psutil

_INTERVAL_SECONDS = 0.002


def private_bytes(process: psutil.Process) -> int:
    """Resident memory, less the mapped files where the system tells them apart."""
    info = process.memory_info()
    return min(info.rss - getattr(info, "shared", 0), getattr(info, "private", info.rss))


class PeakMemory:
    """After the block, `added` is the most that it added to private memory at any moment, in bytes."""

    added = 0

    def __enter__(self) -> Self:
        # By its path, so that the watcher does not import the package; -P keeps its neighbours off sys.path.
        command = [sys.executable, "-P", __file__, str(os.getpid())]
        self._watcher = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._watcher.stdout is not None
        self._watcher.stdout.readline()
        self._before = private_bytes(psutil.Process())
        return self

    def __exit__(self, *exception: object) -> None:
        now = private_bytes(psutil.Process())
        seen = int(self._watcher.communicate()[0] or 0)
        self.added = max(seen, now, self._before) - self._before


def _watch(process: psutil.Process) -> None:
    until_told = threading.Thread(target=sys.stdin.read, daemon=True)
    until_told.start()
    print(flush=True)
    peak = 0
    while until_told.is_alive():
        peak = max(peak, private_bytes(process))
        until_told.join(_INTERVAL_SECONDS)
    print(peak)


if __name__ == "__main__":
    _watch(psutil.Process(int(sys.argv[1])))
