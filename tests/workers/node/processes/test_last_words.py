from workers.node.processes.last_words import RECENT_S, LastWords


def quote(*timed):
    words = LastWords()
    for at, data in timed:
        words.add(data, at)
    words.add(b"", at)
    return words.quote(at)


def test_the_telling_line_is_found_among_stack_frames():
    frames = b"".join(b"frame #%d: c10::Error::Error()\n" % n for n in range(500))
    dump = b'Fatal Python error: Aborted\n  File "model.py", line 3 in forward'

    headline, whole = quote(
        (0, b"terminate called\n  what():  CUDA er"), (0, b"ror\n" + frames + dump)
    )

    assert headline == "what():  CUDA error"
    assert "model.py" in whole and "frame #" not in whole


def test_an_old_warning_is_not_quoted_as_the_cause():
    assert quote((0, b"Warning: harmless error\n"), (RECENT_S + 1, b"\n")) == ("", "")


def test_endless_and_undecodable_output_is_bounded():
    headline, whole = quote(*[(0, b"\xff" * 100_000)] * 20)
    assert headline == whole == "\ufffd" * 1000
