#!/bin/sh
# Measures the checks of the core against its mutants. It needs cargo-mutants 27.
#   mutants.sh models [--seed N] [--count N]   a sample, against the models alone
#   mutants.sh tests [ARGUMENT]...             all, against the core's unit tests
set -eu
cd "$(dirname "$0")/.."
core='src/proto/**'
# These exist for the checks, and are not in the product.
probes='::(rows|history)\b'
case ${1:-} in
models)
  shift
  cargo mutants --package kvferry --file "$core" --exclude-re "$probes" --list --json |
    cargo run --release -p kvferry-models -- mutants "$@"
  ;;
tests)
  shift
  exec cargo mutants --package kvferry --file "$core" --cargo-arg=--lib "$@" -- proto::
  ;;
*)
  echo "usage: $0 models|tests [ARGUMENT]..." >&2
  exit 2
  ;;
esac
