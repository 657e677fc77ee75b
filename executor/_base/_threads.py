"""Starting our threads. Any thread runs this."""

import _thread
import threading
from collections.abc import Callable


def spawn(function: Callable[[], object], name: str) -> bool:
    """Call `function` on a new daemon thread, and say whether one could be started.

    `Thread.start` waits for the thread, where the collector may first run a finalizer that needs
    LOCK, or the batch that the caller is running. So another thread does that waiting.
    """
    try:
        _thread.start_new_thread(_launch, (function, name))
    except RuntimeError:
        return False
    return True


def _launch(function: Callable[[], object], name: str) -> None:
    try:
        threading.Thread(None, function, f"eagerly {name}", daemon=True).start()
    except RuntimeError:
        function()
