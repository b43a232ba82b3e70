"""The release's command lines and variables still work."""

import pytest

from pdcore.settings import load
from pdgate.cli import COMMANDS
from tests.compat import flags
from tests.compat.release import recorded
from tests.compat.surface import lost, parse

RELEASED = parse(recorded("flags.txt"))
REQUIRED = {"worker": ["--model-path", "m"]}


def choices_in(facts):
    return {fact for fact in facts if fact.startswith("choice:")}


def test_every_flag_keeps_its_spellings_its_variable_and_its_use():
    uses = {subject: facts - choices_in(facts) for subject, facts in RELEASED.items()}

    assert lost(uses, parse(flags.describe())) == {}


def test_no_new_flag_is_required():
    commands = {subject.split()[0] for subject in RELEASED}
    required = [s for s, facts in parse(flags.describe()).items() if "optional" not in facts]

    assert [s for s in required if s.split()[0] in commands and s not in RELEASED] == []


@pytest.mark.parametrize("subject", [s for s, facts in RELEASED.items() if choices_in(facts)])
def test_every_choice_is_accepted_from_each_spelling_and_from_the_variable(subject):
    command, variable = subject.split()
    model, required = COMMANDS[command].settings_model(), REQUIRED.get(command, [])

    for choice in (fact.removeprefix("choice:") for fact in choices_in(RELEASED[subject])):
        from_variable = load(model, command, required, {variable: choice})
        name = variable.removeprefix("PDGATE_").lower()
        assert name in from_variable.model_fields_set
        for flag in (fact for fact in RELEASED[subject] if fact.startswith("-")):
            from_flag = load(model, command, [*required, flag, choice], {})
            assert getattr(from_flag, name) == getattr(from_variable, name)
