//! Caches as people save them from transformers.

use safetensors::{Dtype, SafeTensors};

use crate::fixture::{Entry, directory_with};
use crate::run::kvferry;

const TOKENS: usize = 37;
const BLOCK: usize = 8;

fn entry(name: &str, dtype: Dtype, shape: &[usize]) -> Entry {
    (format!("layers.{name}"), dtype, shape.to_vec())
}

fn layer(number: usize, dtype: Dtype, tokens: usize) -> [Entry; 2] {
    ["keys", "values"].map(|role| entry(&format!("{number}.{role}"), dtype, &[1, 2, tokens, 4]))
}

/// Moves a file to one gen rank, and returns the file and that rank's dump.
fn moved(entries: &[Entry]) -> [Vec<u8>; 2] {
    let directory = directory_with(entries);
    let line = "transfer --input in.safetensors --dump out --json --ctx tp2 --gen-block 8";
    kvferry(directory.path(), line).end().completed();
    ["in.safetensors", "out/rank0.safetensors"]
        .map(|name| std::fs::read(directory.path().join(name)).unwrap())
}

/// A dumped tensor's values for some tokens, as `[heads, tokens, head_dim]`.
fn gathered(
    dump: &SafeTensors,
    name: &str,
    table: &str,
    tokens: std::ops::Range<usize>,
) -> Vec<u8> {
    let (pool, table) = (dump.tensor(name).unwrap(), dump.tensor(table).unwrap());
    let &[blocks, heads, size, _] = pool.shape() else { panic!() };
    let rows: Vec<_> = pool.data().chunks(pool.data().len() / (blocks * heads * size)).collect();
    let block = |token: usize| i32::from_le_bytes(table.data().as_chunks().0[token / BLOCK]);
    let row = |head, token| rows[(block(token) as usize * heads + head) * size + token % BLOCK];
    (0..heads).flat_map(|head| tokens.clone().flat_map(move |it| row(head, it))).copied().collect()
}

#[test]
fn shorter_layers_are_windows_over_the_last_tokens() {
    for layers in [
        &[(11, "block_table.window"), (TOKENS, "block_table")][..],
        &[(TOKENS, "block_table"), (1, "block_table.window.2"), (20, "block_table.window.21")],
    ] {
        let entries = layers.iter().enumerate().flat_map(|(n, it)| layer(n, Dtype::BF16, it.0));
        let files = moved(&Vec::from_iter(entries));
        let [input, dump] = files.each_ref().map(|it| SafeTensors::deserialize(it).unwrap());
        for (number, &(tokens, table)) in layers.iter().enumerate() {
            for name in ["key", "value"].map(|role| format!("layers.{number}.{role}")) {
                let landed = gathered(&dump, &name, table, TOKENS - tokens..TOKENS);
                assert_eq!(landed, input.tensor(&format!("{name}s")).unwrap().data());
            }
        }
    }
}

#[test]
fn fp8_moves_with_scales_of_any_granularity() {
    let by_token: [&[usize]; 5] =
        [&[1, 2, TOKENS, 1], &[2, TOKENS, 2], &[2, TOKENS], &[1, 2, TOKENS], &[1, TOKENS, 1]];
    let for_all: [&[usize]; 5] = [&[], &[1], &[2], &[1, 2, 1, 1], &[2, 1, 4]];
    let mut entries = Vec::new();
    for (number, (key, value)) in by_token.into_iter().zip(for_all).enumerate() {
        entries.extend(layer(number, Dtype::F8_E4M3, TOKENS));
        entries.push(entry(&format!("{number}.key_scale"), Dtype::F32, key));
        entries.push(entry(&format!("{number}.value_scale"), Dtype::F32, value));
    }
    let files = moved(&entries);
    let [input, dump] = files.each_ref().map(|it| SafeTensors::deserialize(it).unwrap());
    for number in 0..by_token.len() {
        for (role, table, tokens) in
            [("key_scale", "block_table", TOKENS), ("value_scale", "block_table.recurrent", 1)]
        {
            let name = format!("layers.{number}.{role}");
            assert_eq!(
                gathered(&dump, &name, table, 0..tokens),
                input.tensor(&name).unwrap().data()
            );
        }
    }
}

#[test]
fn other_names_are_listed_beside_the_wanted_form() {
    let named = |name: String| (name, Dtype::F16, vec![2, 5, 4]);
    let others = (0..15).map(|number| named(format!("past_key_values.{number}.k"))).collect();
    let beside = |entry| layer(0, Dtype::F16, 5).into_iter().chain([entry]).collect::<Vec<_>>();
    let form = "kvferry wants layers.N.key and layers.N.value";
    for (entries, causes) in [
        (others, &["has \"past_key_values.0.k\", ", "and 3 more", form][..]),
        (beside(named("layers.0.k".into())), &["\"layers.0.k\" is no known name", form]),
        (beside(named("layers.0.key".into())), &["name the same tensor"]),
        (beside(named("layers.4000000000.key".into())), &["no tensor layers.1.key"]),
        (beside(entry("0.key_scale", Dtype::F32, &[2, 4])), &["not [2 or 1, 5 or 1, scales]"]),
    ] {
        let directory = directory_with(&entries);
        for cause in causes {
            let line = "transfer --input in.safetensors --json";
            kvferry(directory.path(), line).end().failed(2, cause);
        }
    }
}
