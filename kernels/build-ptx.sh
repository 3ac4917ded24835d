#!/usr/bin/env bash
# Generates kernels/ptx from the sources beside it, and assembles every file with ptxas, which alone checks inline PTX.
# With --check it writes nothing, and fails if the committed PTX is not what the sources give.
set -euo pipefail
cd "$(dirname "$0")"

# Later versions write a PTX dialect that CUDA 12 drivers refuse, and any other version writes other text.
version=V12.8.93
case "${1:-}" in
    "" | --check) ;;
    *) echo "usage: $0 [--check]" >&2 && exit 2 ;;
esac
if [[ "$(nvcc --version 2>/dev/null)" != *"$version"* ]]; then
    echo "$0 needs nvcc $version on PATH; docs/cuda.md says how to get it" >&2
    exit 1
fi

fresh=$(mktemp -d)
trap 'rm -rf "$fresh"' EXIT
export fresh

# Comments and spacing are dropped, and so are the hashes of the source's path that nvcc puts in private names.
# Arguments: architecture, module, source, and any further flags.
generate() {
    set -euo pipefail
    local arch=$1 ptx=$fresh/$1/$2.ptx source=cuda/$3.cu
    shift 3
    mkdir -p "$fresh/$arch"
    {
        echo "// Generated from kernels/$source by kernels/build-ptx.sh. Do not edit."
        nvcc -std=c++17 -arch="$arch" -ptx -fmad=false -Werror all-warnings "$@" "$source" -o /dev/stdout |
            sed -E '/^\s*(\/\/.*)?$/d; s/^\s+//; s/\s+/ /g' |
            sed -E 's/_INTERNAL_[0-9a-f]{8}/_INTERNAL_00000000/g; s/_cu_[0-9a-f]{8}/_cu_00000000/g'
    } >"$ptx"
    # It reports a `wgmma` that it had to serialise only as a note.
    local notes
    notes=$(ptxas -arch="$arch" -fmad=false "$ptx" -o /dev/null 2>&1) && [[ -z "$notes" ]] && return
    echo "$arch/$(basename "$ptx"): $notes" >&2
    return 1
}
export -f generate

modules() {
    for arch in sm_80 sm_90a; do
        for module in portable attention packed braided; do
            echo "$arch $module $module"
        done
        for format in Bf16 F16 F32 {Affine,Planes}{4,8}{,Wide} Float{4,8} Trellis{Halves,Bytes}; do
            echo "$arch matmul_${format,,} matmul -DFORMAT=$format"
        done
        echo "$arch float16_inputs matmul -DFORMAT=Planes4F16 -DFLOAT16_INPUTS"
    done
    for arch in sm_89 sm_90a; do
        echo "$arch float8_inputs matmul -DFORMAT=Float8Inputs -DFLOAT8_INPUTS"
    done
}

modules | xargs -L 1 -P "$(nproc)" bash -c 'generate "$@"' generate

if [[ "${1:-}" == --check ]]; then
    diff -rq ptx "$fresh" || { echo "kernels/ptx is out of date: run kernels/build-ptx.sh" >&2 && exit 1; }
else
    rm -rf ptx
    mkdir ptx
    cp -r "$fresh"/* ptx
fi
