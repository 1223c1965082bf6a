//! Reads a cache from a safetensors file.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use kvferry::{Geometry, Lifetime, Role, Tensor};
use memmap2::Mmap;
use safetensors::SafeTensors;
use safetensors::tensor::TensorInfo;

use super::Values;
use crate::exit::BadInput;

/// The length of the header comes before it.
const PREFIX_BYTES: usize = 8;

/// An error lists this many of a file's names.
const LISTED_NAMES: usize = 12;

const WANTED_FORM: &str = "For each layer N from 0, kvferry wants layers.N.key and layers.N.value \
    (or .keys and .values) of shape [heads, tokens, head_dim], and takes layers.N.key_scale and \
    layers.N.value_scale";

pub struct Contents {
    map: Mmap,
    /// Each tensor's bytes and the request's tokens that they hold, in the geometry's order.
    tensors: Vec<(Range<usize>, Range<u32>)>,
}

impl Contents {
    pub fn values(&self, index: usize) -> Values<'_> {
        let (bytes, tokens) = self.tensors[index].clone();
        Values::Stored { bytes: &self.map[bytes], tokens }
    }
}

/// One of the file's tensors.
#[derive(Clone, Copy)]
struct Stored<'a> {
    name: &'a str,
    info: &'a TensorInfo,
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
    let all = BTreeMap::from_iter(header.tensors());
    let found = by_layer_and_role(&all)
        .map_err(|why| anyhow!("{why}. The file has {}. {WANTED_FORM}", list(all.keys())))?;
    let keys = found.iter().filter(|((_, role), _)| *role == Role::Key);
    let longest =
        keys.map(|(_, key)| key.axes()).try_fold(0, |most, it| it.map(|it| it[1].max(most)))?;

    let (mut tensors, mut places) = (Vec::new(), Vec::new());
    for (&(layer, role), stored) in &found {
        let key = found[&(layer, Role::Key)];
        let [heads, tokens, head_dim] = match role {
            Role::Key | Role::Value => stored.axes_beside(key)?,
            _ => stored.scale_axes(key)?,
        };
        let (lifetime, held) = if tokens != key.axes()?[1] {
            // A scale for all tokens has one slot for the request, as recurrent state has.
            (Lifetime::Recurrent, 0..1)
        } else if tokens < longest {
            (Lifetime::Window { tokens: tokens + 1, sinks: 0 }, longest - tokens..longest)
        } else {
            (Lifetime::Full, 0..longest)
        };
        let element = stored.info.dtype.to_string().to_lowercase().parse();
        let element = element.with_context(|| stored.name.to_owned())?;
        tensors.push(Tensor::new(layer, role, element, heads, head_dim).with_lifetime(lifetime));
        let ((start, end), data) = (stored.info.data_offsets, PREFIX_BYTES + header_bytes);
        places.push((data + start..data + end, held));
    }
    Ok((tensors.into_iter().collect(), longest, Contents { map, tensors: places }))
}

/// The tensors under `layers.`, if every layer has a key and a value.
fn by_layer_and_role<'a>(
    all: &'a BTreeMap<String, &TensorInfo>,
) -> Result<BTreeMap<(u32, Role), Stored<'a>>> {
    let mut found = BTreeMap::new();
    for (name, info) in all {
        let Some(rest) = name.strip_prefix("layers.") else { continue };
        let place = parse_name(rest).with_context(|| format!("{name:?} is no known name"))?;
        if let Some(other) = found.insert(place, Stored { name, info }) {
            bail!("{:?} and {name:?} name the same tensor", other.name);
        }
    }
    for layer in 0..=found.keys().last().map_or(0, |last| last.0) {
        for role in [Role::Key, Role::Value] {
            ensure!(found.contains_key(&(layer, role)), "there is no tensor layers.{layer}.{role}");
        }
    }
    Ok(found)
}

fn parse_name(name: &str) -> Option<(u32, Role)> {
    let (layer, role) = name.split_once('.')?;
    let role = match role {
        "key" | "keys" => Role::Key,
        "value" | "values" => Role::Value,
        "key_scale" => Role::KeyScale,
        "value_scale" => Role::ValueScale,
        _ => return None,
    };
    Some((layer.parse().ok()?, role))
}

fn list<'a>(names: impl ExactSizeIterator<Item = &'a String>) -> String {
    let count = names.len();
    let listed =
        Vec::from_iter(names.take(LISTED_NAMES).map(|name| format!("{name:?}"))).join(", ");
    match count {
        0 => "no tensors".into(),
        1..=LISTED_NAMES => listed,
        _ => format!("{listed} and {} more", count - LISTED_NAMES),
    }
}

impl Stored<'_> {
    fn shape(self) -> Result<Vec<u32>> {
        let (name, shape) = (self.name, &self.info.shape);
        ensure!(!shape.contains(&0), "{name}: its shape {shape:?} is empty");
        let lengths = shape.iter().map(|&length| u32::try_from(length));
        lengths.collect::<Result<_, _>>().with_context(|| format!("{name}: its shape is {shape:?}"))
    }

    /// The heads, tokens and head size of keys or values.
    fn axes(self) -> Result<[u32; 3]> {
        let shape = self.shape()?;
        let (&[1, heads, tokens, head_dim] | &[heads, tokens, head_dim]) = &shape[..] else {
            bail!("{}: its shape is {shape:?}, not [heads, tokens, head_dim]", self.name);
        };
        Ok([heads, tokens, head_dim])
    }

    fn axes_beside(self, key: Self) -> Result<[u32; 3]> {
        let (axes @ [heads, tokens, _], [key_heads, key_tokens, _]) = (self.axes()?, key.axes()?);
        let (name, key) = (self.name, key.name);
        ensure!(heads == key_heads, "{name} has {heads} heads, and its key {key_heads}");
        ensure!(tokens == key_tokens, "{key} has {key_tokens} tokens, and {name} has {tokens}");
        Ok(axes)
    }

    /// The heads, tokens and scales of each. Either of the first two may be 1, for all of them.
    fn scale_axes(self, key: Self) -> Result<[u32; 3]> {
        let (shape, [heads, tokens, _]) = (self.shape()?, key.axes()?);
        // A leading 1 may be the batch or the heads, so take the reading that fits the keys best.
        let readings = [Some(&shape[..]), shape.strip_prefix(&[1])].into_iter().flatten();
        let padded = |axes: &[u32]| [0, 1, 2].map(|axis| axes.get(axis).copied().unwrap_or(1));
        let best = (readings.filter(|axes| axes.len() <= 3).map(padded))
            .filter(|axes| [heads, 1].contains(&axes[0]) && [tokens, 1].contains(&axes[1]))
            .max_by_key(|axes| (axes[1], axes[0]));
        best.with_context(|| {
            let name = self.name;
            format!("{name}: its shape is {shape:?}, not [{heads} or 1, {tokens} or 1, scales]")
        })
    }
}
