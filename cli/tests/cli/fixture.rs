//! Makes input files, and checks dumps against them by the documented rules alone.

use std::path::Path;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use tempfile::TempDir;

pub type Entry = (String, Dtype, Vec<usize>);

pub fn entries(layers: usize, dtype: Dtype, shape: &[usize]) -> Vec<Entry> {
    let names = (0..layers).flat_map(|n| ["key", "value"].map(|role| format!("layers.{n}.{role}")));
    names.map(|name| (name, dtype, shape.to_vec())).collect()
}

/// A directory whose `in.safetensors` has random values.
pub fn directory_with(entries: &[Entry]) -> TempDir {
    let mut random = fastrand::Rng::with_seed(7);
    let values = |(_, dtype, shape): &Entry| -> Vec<u8> {
        (0..shape.iter().product::<usize>() * dtype.bitsize() / 8).map(|_| random.u8(..)).collect()
    };
    let values: Vec<_> = entries.iter().map(values).collect();
    let views = entries.iter().zip(&values).map(|((name, dtype, shape), values)| {
        (name, TensorView::new(*dtype, shape.clone(), values).unwrap())
    });
    let directory = TempDir::new().unwrap();
    safetensors::serialize_to_file(views, None, &directory.path().join("in.safetensors")).unwrap();
    directory
}

/// How gen was asked to hold the cache.
#[derive(Clone, Copy)]
pub struct Gen {
    pub dp: usize,
    pub tp: usize,
    pub pp: usize,
    pub cp: usize,
    pub nhd: bool,
    pub block: usize,
    pub cached: usize,
}

pub const GEN: Gen = Gen { dp: 1, tp: 1, pp: 1, cp: 1, nhd: false, block: 8, cached: 0 };

impl Gen {
    pub fn flags(self) -> String {
        let Self { dp, tp, pp, cp, nhd, block, cached } = self;
        let layout = if nhd { "nhd" } else { "hnd" };
        format!(
            "--input in.safetensors --dump out --json --gen dp{dp}tp{tp}pp{pp}cp{cp} \
             --gen-layout {layout} --gen-block {block} --cached-tokens {cached}"
        )
    }

    /// Checks every byte of every rank's dump, and returns how many hold the cache.
    pub fn check(self, directory: &Path) -> usize {
        let input = std::fs::read(directory.join("in.safetensors")).unwrap();
        let input = SafeTensors::deserialize(&input).unwrap();
        let (layers, per_stage, mut moved) = (input.len() / 2, self.dp * self.tp * self.cp, 0);
        for rank in 0..per_stage * self.pp {
            let dump =
                std::fs::read(directory.join(format!("out/rank{rank}.safetensors"))).unwrap();
            let dump = SafeTensors::deserialize(&dump).unwrap();
            let table = dump.tensor("block_table").unwrap();
            assert_eq!(table.dtype(), Dtype::I32);
            let table: Vec<_> =
                table.data().as_chunks().0.iter().map(|it| i32::from_le_bytes(*it)).collect();
            let count = |stage| layers / self.pp + usize::from(stage < layers % self.pp);
            let (first, held) =
                ((0..rank / per_stage).map(count).sum::<usize>(), count(rank / per_stage));
            assert_eq!(dump.len(), 2 * held + 1);
            for (name, ..) in &entries(first + held, Dtype::U8, &[])[2 * first..] {
                let (source, pool) = (input.tensor(name).unwrap(), dump.tensor(name).unwrap());
                moved += self.check_tensor(rank, &source, &pool, &table);
            }
        }
        moved
    }

    fn check_tensor(
        self,
        rank: usize,
        source: &TensorView,
        pool: &TensorView,
        table: &[i32],
    ) -> usize {
        let &[.., all_heads, tokens, head_dim] = source.shape() else { panic!() };
        let t = rank / self.cp % self.tp;
        let first = t * all_heads / self.tp;
        let heads = ((t + 1) * all_heads / self.tp - first).max(1);
        let (blocks, row) = (pool.shape()[0], head_dim * source.dtype().bitsize() / 8);
        let inner = if self.nhd { [self.block, heads] } else { [heads, self.block] };
        assert_eq!(pool.shape(), [blocks, inner[0], inner[1], head_dim]);
        assert_eq!((pool.dtype(), table.len()), (source.dtype(), tokens.div_ceil(self.block)));
        let used: Vec<_> = table.iter().filter(|&&block| block >= 0).collect();
        assert!(blocks >= 2 * used.len() && (used.len() < 8 || !used.is_sorted()));

        let (mut expected, mut moved) = (vec![0xA5; pool.data().len()], 0);
        for token in 0..tokens {
            let (position, place) = (token / self.block, token % self.block);
            if position < self.cached / self.block || position % self.cp != rank % self.cp {
                assert_eq!(table[position], -1);
                continue;
            }
            for head in 0..heads {
                let within =
                    if self.nhd { place * heads + head } else { head * self.block + place };
                let to = (table[position] as usize * heads * self.block + within) * row;
                let from = ((first + head) * tokens + token) * row;
                expected[to..to + row].copy_from_slice(&source.data()[from..from + row]);
                moved += row;
            }
        }
        assert!(expected == pool.data(), "rank {rank} holds wrong bytes");
        moved
    }
}
