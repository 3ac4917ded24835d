#!/usr/bin/env bash
# Checks a binary that runs on this machine, and packs it with its notices and shell completions as NAME.tar.gz.
#
# usage: packaging/archive.sh BINARY NAME
set -euo pipefail
[[ $# -eq 2 ]] || { echo "usage: $0 BINARY NAME" >&2 && exit 2; }
source=$(dirname "$0")/..
"$1" verify "$source/tests/fixtures/llama-4bit" --backend cpu

staged=$(mktemp -d)
trap 'rm -rf "$staged"' EXIT
mkdir -p "$staged/$2/completions"
cp "$1" "$source"/{LICENSE,NOTICE,THIRD_PARTY_NOTICES.md,README.md,RUNBOOK.md} "$staged/$2"
cp -R "$source/docs" "$staged/$2"
"$1" completions bash >"$staged/$2/completions/tensorfold.bash"
"$1" completions zsh >"$staged/$2/completions/_tensorfold"
"$1" completions fish >"$staged/$2/completions/tensorfold.fish"
tar -czf "$2.tar.gz" -C "$staged" "$2"
