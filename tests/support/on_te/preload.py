"""What a fork server for Transformer Engine imports first."""

import contextlib
import gc
import io
import os

from tests.support.on_te.install import install
from tests.support.on_te.releases import chosen_release

gc.disable()  # until tests.support.preload has finished
os.environ["OMP_NUM_THREADS"] = "1"
with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
    install(chosen_release())
