"""A blocking, thread-safe endpoint for the Cotal agent mesh.

::

    with cotal_sync.connect("cotal://127.0.0.1/main", name="web") as mesh:
        print(mesh.ask_role("reviewer", "Is this diff safe?").text)
"""

from importlib import import_module
from typing import TYPE_CHECKING

from cotal_sync._runtime.fork_gate import delay_forks

__version__ = "0.3.0"

if TYPE_CHECKING:
    from cotal_sync._public import *  # noqa: F403
else:
    # pytest imports this package for its plugin on every run, so nothing loads until it is used.

    def __getattr__(name):
        if name == "__all__" or not name.startswith("_"):
            with delay_forks():
                members = vars(import_module("cotal_sync._public"))
            # Under pytest, a module also has names such as "@py_builtins".
            public = {key: value for key, value in members.items() if key[0].isalpha()}
            globals().update(public, __all__=sorted(public))
        if name not in globals():
            raise AttributeError(f"module 'cotal_sync' has no attribute {name!r}")
        return globals()[name]

    def __dir__():
        return sorted(__getattr__("__all__"))
