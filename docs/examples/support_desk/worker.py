"""Keeps the tickets moving with no page open, and tells the staff how each one ended.

python worker.py
"""

from desk import mesh


@mesh.on_turn
def close_ticket(turn):
    if turn.state == "done":
        channel, text = "resolved", turn.result().text
    else:
        channel, text = "escalated", str(turn.error)
    details = {"ticket": turn.conversation.id, "question": turn.question.text}
    # After a crash the turn is handled again. The id lets the broker and readers drop the repeat.
    mesh.multicast(channel, text, data=details, message_id=turn.id)


if __name__ == "__main__":
    mesh.serve_forever()
