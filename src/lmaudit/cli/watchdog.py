"""Kill this process if it is still running some seconds after SIGINT or SIGTERM.

Python runs a signal handler only between bytecodes, and a native call that holds the GIL blocks every thread.
The interpreter's C handler still writes the signal's number to the wakeup descriptor, so a child process can
read it. That child runs this file, and exits when the descriptor is closed.
"""

import os
import select
import signal
import sys
import time

GRACE_SECONDS = 5


def start_watchdog() -> None:
    """Start the watchdog for the rest of this process's life, including the joining of threads at exit."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    os.posix_spawn(
        sys.executable,
        [sys.executable, "-I", "-S", __file__, str(os.getpid())],
        os.environ,
        file_actions=[(os.POSIX_SPAWN_DUP2, reader, 0), (os.POSIX_SPAWN_CLOSE, 1)],
        setsigmask=(signal.SIGINT, signal.SIGTERM),  # A terminal or a scheduler signals the whole group.
    )
    os.close(reader)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    # A signal to a forked worker must not kill its parent.
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))


def _watch_parent(parent_pid: int) -> None:
    deadline = None
    while select.select([0], [], [], deadline and max(0, deadline - time.monotonic()))[0]:
        if not (signal_numbers := os.read(0, 1024)):
            return
        if deadline is None and {signal.SIGINT, signal.SIGTERM} & set(signal_numbers):
            deadline = time.monotonic() + GRACE_SECONDS
    if os.getppid() == parent_pid:
        message = (
            f"Killed {GRACE_SECONDS} s after the interrupt. The same command goes on from what was saved."
        )
        try:
            print(f"lmaudit: {message}", file=sys.stderr, flush=True)
        finally:
            os.kill(parent_pid, signal.SIGKILL)


if __name__ == "__main__":
    _watch_parent(int(sys.argv[1]))
