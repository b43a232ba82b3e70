import itertools
import statistics

import pytest

from pdcore.errors import FatalError
from pdcore.settings import load
from pdgate.bench import BenchSettings
from pdgate.bench.workload import make_workload
from tests.pdgate.bench.test_traces import MOONCAKE


def workload(*flags):
    return make_workload(load(BenchSettings, "bench", [*map(str, flags)], {}))


@pytest.mark.parametrize("burstiness", [0.1, 1, 10])
def test_gaps_have_the_mean_and_the_spread_of_their_gamma_distribution(burstiness):
    flags = "--num-prompts", 20_000, "--request-rate", 40, "--burstiness", burstiness, "--seed", 1
    gaps = [b.at - a.at for a, b in itertools.pairwise(workload(*flags).requests)]
    assert statistics.fmean(gaps) == pytest.approx(1 / 40, rel=0.06)
    assert statistics.pstdev(gaps) == pytest.approx(burstiness**-0.5 / 40, rel=0.08)


def test_a_seed_repeats_a_run_and_none_gives_a_new_one():
    def run(*flags):
        made = workload("--request-rate", 5, *flags)
        return made.requests, made.prompt(3)

    assert run("--seed", 4) == run("--seed", 4)
    assert all(one != other for one, other in zip(run(), run(), strict=True))


def test_prompts_have_their_length_and_share_nothing():
    words, ids = workload("--input-len", 50), workload("--input-len", 50, "--vocab-size", 300)
    assert {len(words.prompt(number).split()) for number in range(100)} == {50}
    assert {len(ids.prompt(number)) for number in range(100)} == {50}
    assert len({tuple(ids.prompt(number)[:16]) for number in range(100)}) == 100
    assert max(max(ids.prompt(number)) for number in range(100)) < 300


@pytest.mark.parametrize(("scale", "block"), [(1, 512), (0.125, 64)])
def test_equal_blocks_of_a_trace_are_equal_prefixes(tmp_path, scale, block):
    (trace := tmp_path / "trace.jsonl").write_text(MOONCAKE)
    made = workload(
        "--trace", trace, "--length-scale", scale, "--speedup", 2, "--vocab-size", 10**9
    )
    first, other, second = map(made.prompt, range(3))
    assert [len(first), len(second)] == [round(1200 * scale), round(810 * scale)]
    assert first[:block] == second[:block]
    assert first[block] != second[block] and first[0] != other[0]
    assert made.describe()["repeated_prompt_tokens"] == block
    assert made.describe()["arrivals_s"] == 1.625
    assert len(workload("--trace", trace, "--num-prompts", 2).requests) == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--trace t --request-rate 3", "--request-rate is set by --trace"),
        ("--speedup 2", "--speedup needs --trace"),
        ("--request-rate 0", "--request-rate: "),
        ("--request-rate nan", "--request-rate: "),
        ("--burstiness 0", "--burstiness: "),
        ("--endpoint chat --vocab-size 9", "chat takes no token ids"),
        ("--extra-body {", "--extra-body: is not JSON"),
        ('--extra-body {"n":2}', "only one streamed answer"),
        ("ftp://host", "the scheme must be http or https"),
    ],
)
def test_flags_that_cannot_work_are_refused(flags, message):
    with pytest.raises(FatalError, match=message):
        workload(*flags.split())
