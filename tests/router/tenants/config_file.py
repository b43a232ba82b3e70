"""A router's config file, in which each tenant's key is `sk-` and its name unless one is given."""

import json

from pdcore.config import reloading


def reload_quickly():
    reloading.POLL_S = reloading.SETTLE_S = 0.02


def key(name, **headers):
    return {"Authorization": f"Bearer sk-{name}"} | headers


class ConfigFile:
    def __init__(self, path):
        self.path = path

    def write(self, models=None, **tenants):
        """Gives the flags that name the file."""
        listed = {name: {"keys": [f"sk-{name}"]} | fields for name, fields in tenants.items()}
        sections = {"tenants": listed, "models": models}
        draft = self.path.with_suffix(".new")
        draft.write_text(json.dumps({name: value for name, value in sections.items() if value}))
        draft.replace(self.path)
        return "--config", self.path
