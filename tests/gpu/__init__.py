"""Tests and probes that need a GPU. With GPU_REHEARSAL=1 they run on a CPU, on the fakes."""

import os

REHEARSAL = bool(os.environ.get("GPU_REHEARSAL"))
