"""The entry point with which a node starts a rank: `python -m workers.rank SOCKET_FD`."""

import sys

from pdcore.processes import die_with_parent
from workers.rank.main import main

if __name__ == "__main__":
    die_with_parent()
    main(int(sys.argv[1]))
