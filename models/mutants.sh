#!/bin/sh
# Runs cargo-mutants on src/proto against the core's direct tests. Arguments go to cargo-mutants.
# The core is copied into a crate of its own, so that a mutant compiles nothing else.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
crate=$root/target/mutants
mkdir -p "$crate/src"
rm -rf "$crate/src/proto"
cp -R "$root/src/proto" "$root/src/bounded.rs" "$root/src/error.rs" "$root/src/limits.rs" "$crate/src"
cp "$root/Cargo.lock" "$root/PROTOCOL.md" "$crate"
cat > "$crate/src/lib.rs" <<'END'
#![allow(unused)]
mod bounded;
mod error;
mod limits;
mod proto;
use error::{Cause, Error, Origin};
END
cat > "$crate/Cargo.toml" <<'END'
[package]
name = "core-only"
edition = "2024"

[lib]
doctest = false

[features]
internals = []

[dependencies]
serde = { version = "1", features = ["derive", "rc"] }
thiserror = "2"

[profile.dev]
debug = false

[workspace]
END
cd "$crate"
exec cargo mutants --in-place --file 'src/proto/**' --timeout 30 "$@"
