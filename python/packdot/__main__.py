"""The `packdot` command."""

import os
import signal
import sys

from packdot import _core


def main() -> int:
    # Python ignores it, but a command should end when its reader does.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    return _core.command([os.fsencode(word) for word in sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
