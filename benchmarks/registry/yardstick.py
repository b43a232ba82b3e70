"""A server that reads heartbeats and does nothing with them. Takes a port and an interval."""

import sys

import uvloop
from aiohttp import web

from pdcore.processes import die_with_parent


async def take(request):
    await request.read()
    return web.Response(text=f'{{"interval":{sys.argv[2]}}}')


if __name__ == "__main__":
    die_with_parent()
    app = web.Application()
    app.router.add_put("/ranks", take)
    address = {"host": "127.0.0.1", "port": int(sys.argv[1]), "backlog": 4096}
    options = {"print": None, "access_log": None, "loop": uvloop.new_event_loop()}
    web.run_app(app, **address, **options)
