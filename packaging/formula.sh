#!/usr/bin/env bash
# Prints the Homebrew formula of a release, which builds from its git tag.
#
# usage: packaging/formula.sh REPOSITORY_URL TAG
set -euo pipefail
[[ $# -eq 2 ]] || { echo "usage: $0 REPOSITORY_URL TAG" >&2 && exit 2; }
commit=$(git rev-parse --verify "refs/tags/$2^{commit}")

cat <<EOF
class Tensorfold < Formula
  desc "Local LLM server whose drafts, batching and caching never change a reply"
  homepage "$1"
  url "$1.git", tag: "$2", revision: "$commit"
  license "Apache-2.0"
  head "$1.git", branch: "main"

  depends_on "rust" => :build

  def install
    system "cargo", "install", *std_cargo_args
    generate_completions_from_executable(bin/"tensorfold", "completions")
    pkgshare.install "tests/fixtures/llama-4bit"
  end

  test do
    system bin/"tensorfold", "verify", pkgshare/"llama-4bit", "--backend", "cpu"
  end
end
EOF
