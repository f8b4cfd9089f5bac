"""A helper process must not outlive the one that it serves, even if that was killed."""

import os
import threading
import time


def end_with(parent: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
