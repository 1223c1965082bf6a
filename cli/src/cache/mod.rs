//! The cache that a command moves: its geometry and every value in it.

mod file;
mod model;

use std::fmt;
use std::ops::Range;
use std::path::PathBuf;

use anyhow::Result;
use kvferry::{Element, Geometry, Lifetime, Role, Tensor};
pub use model::Model;
use serde::{Deserialize, Serialize};

/// Where a cache comes from. Each rank opens it for itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Source {
    File(PathBuf),
    Model {
        model: Model,
        tokens: u32,
    },
    /// Keys and values by turns, in `buffers` tensors of plain bytes.
    Bytes {
        buffers: u32,
        heads: u32,
        head_bytes: u32,
        tokens: u32,
    },
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => path.display().fmt(f),
            Self::Model { model, .. } => model.fmt(f),
            Self::Bytes { .. } => f.write_str("random bytes"),
        }
    }
}

pub struct Cache {
    pub geometry: Geometry,
    pub tokens: u32,
    file: Option<file::Contents>,
    seed: u64,
}

/// One tensor's values.
pub enum Values<'a> {
    /// Dense `[heads, tokens, head_dim]`. Earlier tokens have left the window, and are zeros.
    Stored { bytes: &'a [u8], tokens: Range<u32> },
    /// Random, and defined for any head and token.
    Seeded(u64),
}

impl Cache {
    pub fn open(source: &Source, seed: u64) -> Result<Self> {
        let (geometry, tokens, file) = match *source {
            Source::File(ref path) => file::open(path).map(|it| (it.0, it.1, Some(it.2)))?,
            Source::Model { model, tokens } => (model.geometry(), tokens, None),
            Source::Bytes { buffers, heads, head_bytes, tokens } => {
                let role = |index| if index % 2 == 0 { Role::Key } else { Role::Value };
                let tensor = |i| Tensor::new(i / 2, role(i), Element::U8, heads, head_bytes);
                ((0..buffers).map(tensor).collect(), tokens, None)
            }
        };
        Ok(Self { geometry, tokens, file, seed })
    }

    /// The tensor must be one of the geometry's.
    pub fn values(&self, layer: u32, role: Role) -> Values<'_> {
        let tensors = self.geometry.tensors();
        let index = tensors.partition_point(|it| (it.layer, it.role) < (layer, role));
        match &self.file {
            Some(file) => file.values(index),
            None => Values::Seeded(mix(self.seed, index as u64)),
        }
    }

    /// The length of a tensor's token axis.
    pub fn extent(&self, lifetime: Lifetime) -> u32 {
        if lifetime == Lifetime::Recurrent { 1 } else { self.tokens }
    }
}

impl Values<'_> {
    /// Fills `row` with the elements of one head and token.
    pub fn row(&self, head: u32, token: u32, row: &mut [u8]) {
        match *self {
            Self::Stored { ref tokens, .. } if token < tokens.start => row.fill(0),
            Self::Stored { bytes, ref tokens } => {
                let start =
                    (head as usize * tokens.len() + (token - tokens.start) as usize) * row.len();
                row.copy_from_slice(&bytes[start..start + row.len()]);
            }
            Self::Seeded(seed) => {
                // A step that differs by row keeps this at memory speed, and no two rows alike.
                let mut word = mix(seed, u64::from(head) << 32 | u64::from(token));
                let step = mix(word, 1) | 1;
                let (words, rest) = row.as_chunks_mut();
                for bytes in words {
                    *bytes = word.to_le_bytes();
                    word = word.wrapping_add(step);
                }
                rest.iter_mut().zip(word.to_le_bytes()).for_each(|(byte, value)| *byte = value);
            }
        }
    }
}

/// A seed for each `index`, drawn from `seed`.
pub fn mix(seed: u64, index: u64) -> u64 {
    let draw = |seed| fastrand::Rng::with_seed(seed).u64(..);
    draw(draw(seed) ^ index)
}
