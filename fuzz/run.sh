#!/bin/sh
# Usage: fuzz/run.sh SECONDS [TARGET...]
# Fuzzes each target for that long, from its seeds. New inputs collect in fuzz/corpus.
set -eu
cd "$(dirname "$0")/.."
seconds=$1
shift
[ $# -gt 0 ] || set -- $(cargo fuzz list)
cargo fuzz build --sanitizer none --codegen-units 16
for target; do
    mkdir -p "fuzz/corpus/$target"
    cargo fuzz run --sanitizer none --codegen-units 16 "$target" \
        "fuzz/corpus/$target" "fuzz/seeds/$target" -- \
        -max_total_time="$seconds" -max_len=1024 -timeout=60 -verbosity=0 -print_final_stats=1
done
