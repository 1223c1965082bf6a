//! Reads a cache from a safetensors file.

use std::fs::File;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use kvferry::{Geometry, Role, Tensor};
use memmap2::Mmap;
use safetensors::SafeTensors;
use safetensors::tensor::TensorInfo;

use crate::exit::BadInput;

/// The length of the header comes before it.
const PREFIX_BYTES: usize = 8;

pub struct Contents {
    map: Mmap,
    /// In the geometry's order.
    tensors: Vec<Range<usize>>,
}

impl Contents {
    pub fn tensor(&self, index: usize) -> &[u8] {
        &self.map[self.tensors[index].clone()]
    }
}

/// Also returns the number of tokens.
pub fn open(path: &Path) -> Result<(Geometry, u32, Contents)> {
    Ok(read(path).map_err(|why| BadInput(format!("{}: {why:#}", path.display())))?)
}

fn read(path: &Path) -> Result<(Geometry, u32, Contents)> {
    ensure!(path.metadata()?.is_file(), "not a regular file");
    // SAFETY: the map is only read. A file that changes meanwhile fails the check or kills a rank.
    let map = unsafe { Mmap::map(&File::open(path)?) }?;
    let (header_bytes, header) =
        SafeTensors::read_metadata(&map).context("cut short, or not a safetensors file")?;
    let mut unread = header.tensors();
    let (mut tensors, mut ranges, mut tokens) = (Vec::<Tensor>::new(), Vec::new(), None);
    unread.retain(|name, _| name.starts_with("layers."));
    for layer in 0.. {
        for role in [Role::Key, Role::Value] {
            let name = format!("layers.{layer}.{role}");
            let Some(info) = unread.remove(&name) else {
                let stray = unread.keys().min().filter(|_| role == Role::Key);
                let stray = stray.map(|stray| format!(", yet there is {stray:?}"));
                bail!("there is no tensor {name}{}", stray.unwrap_or_default());
            };
            let [heads, length, head_dim] = axes(info).context(name.clone())?;
            let first = *tokens.get_or_insert(length);
            ensure!(length == first, "{name} has {length} tokens, and layers.0.key has {first}");
            if let Some(key) = tensors.last().filter(|key| key.layer == layer) {
                ensure!(key.heads == heads, "{name} has {heads} heads, and its key {}", key.heads);
            }
            let element = info.dtype.to_string().to_lowercase().parse()?;
            tensors.push(Tensor::new(layer, role, element, heads, head_dim));
            let (start, end) = info.data_offsets;
            ranges.push(PREFIX_BYTES + header_bytes + start..PREFIX_BYTES + header_bytes + end);
        }
        if unread.is_empty() {
            break;
        }
    }
    Ok((tensors.into_iter().collect(), tokens.unwrap_or(0), Contents { map, tensors: ranges }))
}

fn axes(info: &TensorInfo) -> Result<[u32; 3]> {
    let shape = &info.shape[..];
    let (&[1, heads, tokens, head_dim] | &[heads, tokens, head_dim]) = shape else {
        bail!("its shape is {shape:?}, not [heads, tokens, head_dim]");
    };
    ensure!(!shape.contains(&0), "its shape {shape:?} is empty");
    Ok([heads.try_into()?, tokens.try_into()?, head_dim.try_into()?])
}
