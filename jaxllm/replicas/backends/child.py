"""The script of a replica's process. It ties its life to its parent's before the slow imports.

Unlike `multiprocessing`, it never runs the parent's main module again.
"""

import ctypes
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection

_PR_SET_PDEATHSIG = 1


def _main(descriptor: int, parent_id: int) -> None:
    if sys.platform == "linux":  # this works even if we are frozen, or the parent has forked
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent_id:
        return
    # A service manager signals every process, and the parent needs us while it drains.
    signal.signal(signal.SIGTERM, lambda *_: None)
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    sys.path[:], setup = connection.recv()

    from jaxllm.replicas.backends.host import Host

    host = Host(setup)

    def send() -> None:
        while True:
            connection.send_bytes(host.next_batch())

    threading.Thread(target=_exit_after, args=(send,), daemon=True).start()
    while True:
        host.handle(connection.recv())


def _exit_after(run: Callable[[], None]) -> None:
    """Without the clean-up, in which XLA could wait for ever."""
    try:
        run()
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


if __name__ == "__main__":
    _exit_after(lambda: _main(*map(int, sys.argv[1:])))
