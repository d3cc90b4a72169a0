"""A script that runs a broker, and kills the broker if its own parent dies.

Arguments: the parent's process id, the folder to remove in that case, and the broker's command.

Every mesh starts this script, so it imports little: loading ``subprocess`` and ``shutil`` would
cost twice as much as starting the broker does.
"""

import contextlib
import os
import signal
import sys


def main(parent: int, folder: str, command: list[str]) -> None:
    stdout_to_stderr = [(os.POSIX_SPAWN_DUP2, 2, 1)]
    try:
        broker = os.posix_spawnp(command[0], command, os.environ, file_actions=stdout_to_stderr)
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error.strerror}")

    def kill_broker(*_: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(broker, signal.SIGKILL)

    def check_parent(*_: object) -> None:
        if os.getppid() != parent:
            kill_broker()

    signal.signal(signal.SIGTERM, kill_broker)
    signal.signal(signal.SIGALRM, check_parent)
    # A signal that the parent's thread had blocked is still blocked here.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM, signal.SIGALRM])
    signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)
    try:
        print(broker, flush=True)
    finally:
        os.waitpid(broker, 0)
        signal.setitimer(signal.ITIMER_REAL, 0)
        if os.getppid() != parent:
            import shutil

            shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], sys.argv[3:])
