#!/usr/bin/env bash
# Runs the GPU's tests, probes and benchmark with no network. `make gpu-kit` copies it to .whl/run.
# From the checkout's root: bash .whl/run [checks] [probes] [bench] [only]. See docs/gpu.md.
set -u
[ $# -gt 0 ] || set -- checks probes bench
for stage in "$@"; do
    case $stage in
        checks | probes | bench | only) ;;
        *) echo "there is no stage '$stage': use checks, probes, bench or only" >&2; exit 2 ;;
    esac
done
[ -d tests/gpu ] || { echo "run this from the checkout's root" >&2; exit 2; }

python=${PYTHON:-python3} out=${OUT:-.whl/logs} scratch=$(mktemp -d) status=0
trap 'rm -rf "$scratch"' EXIT
mkdir -p "$out"
"$python" -m pip install --quiet --no-index --no-deps --no-compile --target "$scratch/site" \
    .whl/*.whl || exit
# Workers start with `python -P`, so the checkout must be on the path as well.
export PYTHONPATH=$scratch/site:$PWD PYTHONUNBUFFERED=1 PYTHONFAULTHANDLER=1 HF_HUB_OFFLINE=1
export NCCL_DEBUG=${NCCL_DEBUG:-WARN} OMP_NUM_THREADS=${OMP_NUM_THREADS:-2}
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 # The machine's plugins may not suit the kit's pytest.
ulimit -c 0

# job NAME SECONDS COMMAND...: at the limit, Python prints every thread's stack and ends.
job() {
    local name=$1 limit=$2 start=$SECONDS
    shift 2
    timeout -s ABRT -k 5 "$limit" "$@" >"$scratch/$name" 2>&1
    echo "== $name: exit $? after $((SECONDS - start)) s" >>"$scratch/$name"
}

# tests NAME SECONDS PYTEST_ARGUMENTS...
tests() {
    job "$1" "$2" "$python" -m pytest -m gpu -v --tb=short --timeout=$(($2 - 30)) \
        -p pytest_timeout -p pytest_asyncio.plugin -p no:cacheprovider "${@:3}"
}

# report FILE NAME...: writes those jobs' whole output to FILE, and prints a digest.
report() {
    local name digest='^(== |\* |\| |FAILED|ERROR|E  |[A-Za-z._]*(Error|Exit)\b|=+ .* in [0-9.]+s)'
    : >"$out/$1"
    for name in "${@:2}"; do
        cat "$scratch/$name" >>"$out/$1"
        grep -aE "$digest|WARNING" "$scratch/$name" | cut -c1-170 | uniq | tail -n 32
        tail -n 1 "$scratch/$name" | grep -q ': exit 0 ' || status=1
    done
}

# These measure no speed, so they share the GPU. Only the large pool needs all of its memory.
checks() {
    local kernels=tests/gpu/test_kernels.py nccl=tests/gpu/test_nccl.py
    local large=tests/gpu/test_large_pool.py faults='outlives or never_run'
    tests float32 240 $kernels -k float32 &
    tests bfloat16 240 $kernels -k bfloat16 &
    tests float16 240 $kernels -k 'not (float32 or bfloat16)' &
    tests hand-offs 300 $nccl -k "not ($faults)" &
    tests faults 300 $nccl -k "$faults" &
    tests others 240 tests/gpu --ignore $kernels --ignore $nccl --ignore $large &
    wait
    tests large-pool 120 $large
    report kernels.log float32 bfloat16 float16
    report nccl.log hand-offs faults
    report steps.log others large-pool
}

probes() {
    job machine 60 "$python" -m tests.gpu.probes machine
    job speed 180 "$python" -m tests.gpu.probes speed
    job lazy 240 "$python" -m tests.gpu.probes lazy
    report probes.log machine speed lazy
}

bench() {
    local flags=(--device cuda --dtype bfloat16 --model random-qwen3-4b --rounds 2)
    if [ -n "${GPU_REHEARSAL:-}" ]; then
        local tiny='from testing.models import tiny_model; print(tiny_model(vocab_size=20000))'
        flags=(--device cpu --dtype float32 --model "$("$python" -c "$tiny")" --rounds 1)
    fi
    job bench 300 "$python" -m benchmarks.workers.speed "${flags[@]}"
    report bench.log bench
}

only() {
    tests only 300 tests/gpu -k "${K:?set K to an expression for pytest -k}"
    report only.log only
}

for stage in "$@"; do "$stage"; done
exit $status
