#!/usr/bin/env bash
# The checks that need an NVIDIA GPU, for a card of 80 GB. Needs torch and transformers, and 60 GB of disk.
#
# usage: tests/gpu.sh CHECKPOINTS [PART...]
#
# CHECKPOINTS holds the published configs and tensor lists. The parts are kernels, wide, verify and serve; the default is
# all. One of the `families` below is its share of verify. A machine without Rust can be given builds: TENSORFOLD is the
# binary, and TENSORFOLD_TESTS the library's tests.
set -uo pipefail
lists=$(realpath "${1:?usage: tests/gpu.sh CHECKPOINTS [PART...]}")
cd "$(dirname "$0")/.." || exit
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
model=$scratch/model drafter=$scratch/drafter url=http://127.0.0.1:8080 failures=0
[[ -n ${TENSORFOLD:-} ]] || cargo build --release || exit
tensorfold=${TENSORFOLD:-${CARGO_TARGET_DIR:-target}/release/tensorfold}
read -ra tests <<<"${TENSORFOLD_TESTS:-cargo test --release --lib --}"
python3 tests/shapes.py "$lists" "$scratch" || exit

check() {
    local started=$SECONDS outcome=passed
    "$@" || outcome=FAILED failures=$((failures + 1))
    echo "== $outcome in $((SECONDS - started)) s: $*"
}

# A shape, its tensor list, a folder, and flags.
full_size() { rm -rf "$3" && python3 tests/full_size.py "$scratch/$1/config.json" "$lists/$2" "${@:3}"; }

kernels() { check "${tests[@]}" --ignored cuda --skip given --skip real_text; }

# A command that writes $model with its logits.
matches() {
    rm -rf "$model" && "$@" && TENSORFOLD_CHECKPOINT=$model "${tests[@]}" --ignored --nocapture cuda::matches_transformers_on_a
}

bonsai() { full_size bonsai ternary-bonsai-2-27b-mlx-2bit/tensors.tsv "$model" --layers 8 && python3 tests/unrotated.py "$model"; }

wide() {
    check matches python3 tests/checkpoints.py wide "$model"
    check matches python3 tests/hybrid_checkpoints.py wide "$model"
    check matches bonsai
    while read -r -u 3 script folder experts; do
        check matches python3 "tests/wide_$script.py" "$lists/$folder/config.json" "$model" --experts "$experts"
    done 3<<EOF
mixtures qwen3.6-35b-a3b 8
mixtures nemotron-3.5-lightning-30b-a3b 6
mixtures gemma-4-26b-a4b 8
streams qwen3.8-flash-next 32
streams glm-5.3-flash 8
streams deepseek-v4-flash 6
EOF
}

# Of $model, with a part of the line that must name its drafter, and flags.
audit() {
    "$tensorfold" verify "$model" --backend cuda --streams 16 --context 4096 "${@:2}" 2>&1 | tee "$scratch/audit" &&
        grep -q "^drafter .*$1" "$scratch/audit"
}

# A drafter's shape and tensor list.
audit_with() { full_size "$1" "$2" "$drafter" && audit "and context copies" --drafter "$drafter"; }

# Qwen3.6's is a file of its own beside the model's.
side_head() {
    full_size qwen3.6 qwen3.6-35b-a3b-mlx-4bit/mtp-tensors.tsv "$drafter" &&
        mv "$drafter/model.safetensors" "$model/mtp-4bit.safetensors"
}

families=(bonsai nemotron qwen3.6 gemma flash-next glm deepseek)

family() {
    case $1 in
    bonsai)
        check full_size bonsai ternary-bonsai-2-27b-mlx-2bit/tensors.tsv "$model"
        check audit_with 27b-dflash2 qwen3.8-27b-dflash2/tensors.tsv
        ;;
    nemotron)
        check full_size nemotron nemotron-3.5-lightning-30b-a3b/tensors.mlx-4bit.tsv "$model"
        check audit MTP
        ;;
    qwen3.6)
        check full_size qwen3.6 qwen3.6-35b-a3b-mlx-4bit/tensors.tsv "$model"
        check side_head
        check audit MTP
        ;;
    gemma)
        check full_size gemma gemma-4-26b-a4b/tensors.mlx-4bit.tsv "$model"
        check audit_with gemma-assistant gemma-4-26b-a4b-assistant/tensors.hf.tsv
        check audit_with gemma-dflash gemma-4-26b-a4b-dflash/tensors.hf.tsv
        ;;
    flash-next)
        check full_size flash-next qwen3.8-flash-next-mlx-6bit-mtp/tensors-4bit.tsv "$model" --layers 8
        check audit MTP
        ;;
    glm)
        check full_size glm glm-5.3-flash/tensors.mlx-4bit.tsv "$model" --layers 7
        check audit MTP
        check audit_with glm-dflash2 glm-5.3-flash-dflash2/tensors.hf.tsv
        ;;
    deepseek)
        check full_size deepseek deepseek-v4-flash/tensors.mlx-4bit.tsv "$model" --layers 6
        check audit_with deepseek-mtp deepseek-v4-flash/tensors.mtp-mlx.tsv
        check audit_with deepseek-dspark deepseek-v4-flash/tensors.dspark-mlx.tsv
        ;;
    esac
}

verify() { for name in "${families[@]}"; do family "$name"; done; }

# The server's flags. The budget is small, so that requests pause and prefixes are evicted.
soak() {
    TENSORFOLD_CUDA_MEMORY_LIMIT_GB=28 "$tensorfold" serve "$@" --context 4096 2>"$scratch/log" &
    local server=$! outcome
    until curl -sfo /dev/null "$url/health"; do
        kill -0 "$server" || { cat "$scratch/log" && return 1; }
        sleep 0.2
    done
    python3 benches/soak.py "$url" --pid "$server" --clients 48 --conversations 24 --seconds 180
    outcome=$?
    kill "$server" && wait "$server"
    return "$outcome"
}

serve() {
    local flags=("$model" --drafter "$drafter" --backend cuda)
    check full_size 27b qwen3.8-27b-mlx-4bit/tensors.tsv "$model"
    check full_size 27b-dflash2 qwen3.8-27b-dflash2/tensors.tsv "$drafter"
    check "$tensorfold" verify "${flags[@]}" --streams 16 --context 4096
    check python3 benches/latencies.py "$url" --serve "$tensorfold serve ${flags[*]} --snapshot-dir $scratch/prefixes"
    check soak "${flags[@]}" --snapshot-dir none
}

[[ $# -gt 1 ]] || set -- "$1" kernels wide verify serve
for part in "${@:2}"; do
    case $part in
    kernels | wide | verify | serve) "$part" ;;
    *)
        [[ " ${families[*]} " == *" $part "* ]] || { echo "no such part: $part" >&2 && exit 2; }
        family "$part"
        ;;
    esac
done
exit $((failures > 0))
