"""Signals that ask a run to stop. They are only noted, so that it can stop where its state is whole."""

import os
import select
import signal
import stat
import threading
import time
from collections.abc import Iterable
from typing import Any

_ECHO_SECONDS = 1.0  # a launcher may pass on a Ctrl-C that the terminal has sent already
_DYING_MILLISECONDS = 500


class StopRequest:
    """While it listens, `received` is the first signal that came, or 0. A second Ctrl-C interrupts at once."""

    def __init__(self) -> None:
        self.received = 0
        self._when = 0.0
        self._earlier: dict[int, Any] = {}

    def listen(self, signals: Iterable[int]) -> None:
        self.received = 0
        if threading.current_thread() is threading.main_thread():
            self._earlier = {number: signal.signal(number, self._note) for number in signals}

    def close(self) -> None:
        earlier, self._earlier = self._earlier, {}
        for number, handler in earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _: Any) -> None:
        if not self.received:
            self.received, self._when = number, time.monotonic()
            _outlive_readers()
            if number == signal.SIGINT:  # not `print`, which this handler may have interrupted
                os.write(2, b"\nSaving after this step. Press Ctrl-C again to stop without saving.\n")
        elif number == signal.SIGINT and time.monotonic() - self._when > _ECHO_SECONDS:
            raise KeyboardInterrupt


def _outlive_readers() -> None:
    """The same signal may have killed a `tee`, and then the next line of output would end the run unsaved."""
    pipes = [fd for fd in (1, 2) if stat.S_ISFIFO(os.fstat(fd).st_mode)]
    if pipes and hasattr(select, "poll"):
        poll = select.poll()
        for fd in pipes:
            poll.register(fd, select.POLLERR)
        for fd, _ in poll.poll(_DYING_MILLISECONDS):
            try:
                os.dup2(os.open("/dev/tty", os.O_WRONLY), fd)
            except OSError:
                os.dup2(os.open(os.devnull, os.O_WRONLY), fd)


def leave_signals_to_the_parent(_: int = 0) -> None:
    """For a loader's worker. Schedulers signal every process, and a worker's death would end the step in progress."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):
        signals = {signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
        signal.pthread_sigmask(signal.SIG_BLOCK, signals)
        threading.Thread(target=_exit_when_the_parent_asks, args=[signals], daemon=True).start()


def _exit_when_the_parent_asks(signals: set[int]) -> None:
    while signal.sigwaitinfo(signals).si_pid != os.getppid():
        pass
    os._exit(0)
