"""The one process that is the Flask service's peer: it has the roster row and handles DMs.

COTAL_LINK=cotal://127.0.0.1/main python flask_peer.py
"""

from flask_app import mesh

mesh.serve_forever()
