"""Let Megatron find Muon, Lion and SOAP in the released emerging-optimizers.

Megatron imports SOAP from a module that release 0.3 has under an older name. If that fails, it goes on as if
the whole package were missing.
"""

import sys
from importlib import import_module
from importlib.util import find_spec

PACKAGE = "emerging_optimizers"


def install() -> None:
    """Call it before anything imports Megatron."""
    wanted = f"{PACKAGE}.legacy_soap"
    if wanted not in sys.modules and find_spec(PACKAGE) and not find_spec(wanted):
        sys.modules[wanted] = import_module(f"{PACKAGE}.soap.soap")
