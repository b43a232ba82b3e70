"""Fuzzes request bodies with atheris, which must be installed:

python -m tests.workers.api.fuzz -max_total_time=60
"""

import json
import sys
import tempfile
from pathlib import Path


def main():
    import atheris

    with atheris.instrument_imports(include=["workers.api", "workers.output", "workers.grammar"]):
        from tests.workers.api.any_body import PARSERS, serve_or_refuse
        from tests.workers.api.test_any_body import NAMES, VALID, WITH_TOOLS

    with tempfile.TemporaryDirectory() as folder:
        corpus, words = Path(folder, "corpus"), Path(folder, "words")
        corpus.mkdir()
        for number, body in enumerate([VALID, *WITH_TOOLS]):
            (corpus / str(number)).write_text(json.dumps(body))
        entries = [f'\\"{name}\\":1,' for name in NAMES] + ["null", "true", "[]", "{}", "\\\\ud83d"]
        words.write_text("".join(f'"{entry}"\n' for entry in entries))
        arguments = [*sys.argv, f"-dict={words}", str(corpus)]
        atheris.Setup(arguments, lambda raw: serve_or_refuse(raw, PARSERS[len(raw) % len(PARSERS)]))
        atheris.Fuzz()


if __name__ == "__main__":
    main()
