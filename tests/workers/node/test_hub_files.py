"""A model from the hub is opened with the same files as the same model in a folder."""

import shutil
from pathlib import Path

from testing.models import tiny_model
from workers.node.model import Model
from workers.settings import WorkerSettings


async def test_the_template_for_tools_is_downloaded_too(tmp_path, monkeypatch):
    hub, cache = shutil.copytree(tiny_model(), tmp_path / "hub"), tmp_path / "cache"
    source = "{{ tools }} {{ messages }}"
    (hub / "additional_chat_templates").mkdir()
    (hub / "additional_chat_templates/tool_use.jinja").write_text(source)

    def download(name, allow_patterns, local_files_only):
        for file in map(Path, allow_patterns):
            if (hub / file).exists():
                (cache / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(hub / file, cache / file)
        return cache

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)

    model = await Model.open(WorkerSettings(model_path="org/tiny"))

    assert model.text.tool_template.source == source
