"""Starts an edge process. Only a router runs this, with the edge's number and its two sockets."""

import logging
import socket
import sys

import uvloop

from pdcore import aliases, logs, output
from pdcore.processes import die_with_parent


def main(number: str, *descriptors: str) -> int:
    die_with_parent()
    aliases.skip_old_arguments()
    from router.processes import edge  # this takes a while, in which the parent may end

    settings = edge.settings_from_parent()
    logs.configure("router", settings.log_level, settings.log_format)
    messages, sockets = (socket.socket(fileno=int(each)) for each in descriptors)
    try:
        with output.never_blocking():
            return uvloop.run(edge.run(settings, messages, sockets))
    except Exception:
        logging.getLogger(__name__).exception("edge process %s failed", number)
        return 1
    finally:
        output.drain()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
