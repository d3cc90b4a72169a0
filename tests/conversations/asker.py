"""One process of the test that kills them: ``python -m tests.conversations.asker SPEC``.

It asks the questions that ``numbers`` lists, and handles ended turns if ``handles`` is set. It
prints what it sees as lines of JSON, and runs until its standard input is closed.
"""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import cotal_sync

AGENTS = ("ann", "ben", "cy")


def conversation(mesh, number):
    target = {"role": "helper"} if number % 2 else {"to": AGENTS[number // 2 % 3]}
    return mesh.conversation(id=f"ticket-{number}", **target)


def report(*event):
    os.write(1, json.dumps(event).encode() + b"\n")  # One write, which no kill or thread can split.


def outcome(turn):
    return turn.result().text if turn.state == "done" else repr(turn.error)


def main(spec):
    # On an overloaded machine, the wait for the store's lock can outlast the default timeout.
    mesh = cotal_sync.CotalEndpoint(spec["link"], **{"timeout": 120} | spec["options"])
    if spec["handles"]:
        mesh.on_turn(lambda turn: report("handled", int(turn.question.text), outcome(turn)))
        mesh.start()
    report("ready", 0, None)

    def ask(number):
        try:
            # A repeat finds the turn that the first call made, and sends nothing.
            turn = conversation(mesh, number).send(str(number), message_id="first")
            report("answered", number, [[reply.text for reply in turn], outcome(turn)])
        except Exception as error:
            report("answered", number, repr(error))

    with ThreadPoolExecutor(4) as pool:
        pool.map(ask, spec["numbers"])
    sys.stdin.read()
    mesh.stop()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
