"""A script that runs a broker, and kills the broker if its own parent dies.

Arguments: the parent's process id, the folder to remove in that case, and the broker's command.
"""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time


def main(parent: int, folder: str, command: list[str]) -> None:
    try:
        broker = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=sys.stderr)
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error.strerror}")
    signal.signal(signal.SIGTERM, lambda *_: broker.kill())

    def watch_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        broker.kill()

    threading.Thread(target=watch_parent, daemon=True).start()
    try:
        print(broker.pid, flush=True)
    finally:
        broker.wait()
        if os.getppid() != parent:
            shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], sys.argv[3:])
