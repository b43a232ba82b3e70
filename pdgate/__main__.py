"""`python -m pdgate`, which is the same as the `pdgate` command."""

import sys
from pathlib import Path

# Python puts the current folder first on the path, where a `router.py` would hide our package.
if not sys.flags.safe_path and Path(sys.path[0]).resolve() != Path(__file__).resolve().parents[1]:
    del sys.path[0]

from pdgate.cli import main

raise SystemExit(main())
