//! Makes a pool of an engine's tensors.

use std::sync::Arc;

use kvferry::{Axis, Element, Group, Layout, Lifetime, Memory, Region, Role, Stripe, View};
use pyo3::prelude::*;
use pyo3::types::PyRange;

use crate::arguments::{self, Object, field};
use crate::array::{Array, item_bytes};
use crate::error::{Raised, Result, invalid};
use crate::shared_memory::SharedMemory;

struct Tensor {
    name: String,
    view: View,
    /// Whether it has a token or slot axis.
    has_tokens: bool,
    tokens_per_entry: Option<u32>,
    group: usize,
    array: Array,
    /// Keeps the array valid.
    owner: Py<PyAny>,
}

/// Puts a name before the detail of an error.
fn about<T>(name: &str, call: impl FnOnce() -> Result<T>) -> Result<T> {
    call().map_err(|raised| match raised {
        Raised::Ours(error) => {
            kvferry::Error::new(error.cause(), format!("{name}: {}", error.detail())).into()
        }
        other => other,
    })
}

fn parse_all<'a, T: std::str::FromStr<Err = kvferry::Error>>(
    names: impl Iterator<Item = &'a str>,
) -> kvferry::Result<Vec<T>> {
    names.map(str::parse).collect()
}

impl Tensor {
    fn read<'py>(name: &str, from: &Object<'py>, exported: &Object<'py>) -> Result<Self> {
        let owner = exported.getattr("memory")?;
        let array = Array::read(&owner)?;
        let dtype = |of, default| -> Result<Element> {
            Ok(field::<Option<String>>(of, "dtype")?.map_or(Ok(default), |name| name.parse())?)
        };
        let stored = dtype(exported, array.element)?;
        let element = dtype(from, stored)?;
        if item_bytes(element) != item_bytes(stored) {
            return Err(invalid(format!("its {stored} elements cannot hold {element}")));
        }
        let axes: Vec<Axis> = parse_all(field::<String>(from, "axes")?.split_whitespace())?;
        let roles = field::<Vec<String>>(from, "roles")?;
        let roles: Vec<Role> = parse_all(roles.iter().map(String::as_str))?;
        let mut view = View::new(element, &axes, &array.shape, &array.strides)?
            .holding(field::<Vec<u32>>(from, "layers")?, roles);
        let heads = field::<Option<Bound<'_, PyRange>>>(from, "heads")?;
        let heads = heads.map(|heads| arguments::range("heads", &heads)).transpose()?;
        match field(from, "total_heads")? {
            Some(total) => view = view.with_heads(heads.unwrap_or(0..total), total),
            None if heads.is_none() && !axes.contains(&Axis::Head) => {}
            None => return Err(invalid("it has heads, so it needs total_heads".into())),
        }
        let (name, group) = (name.into(), field(from, "group")?);
        let has_tokens = axes.contains(&Axis::Token) || axes.contains(&Axis::Slot);
        let tokens_per_entry = field(from, "tokens_per_entry")?;
        Ok(Self { name, view, has_tokens, tokens_per_entry, group, array, owner: owner.unbind() })
    }
}

/// Unless the caller states the number of blocks, the group's tensors must agree on it.
fn group(index: usize, from: &Object<'_>, tensors: &mut [Tensor]) -> Result<Group> {
    let (blocks, tokens): (Option<u32>, Option<u32>) =
        (field(from, "blocks")?, field(from, "tokens_per_block")?);
    let (whole_blocks, entry) = (field(from, "whole_blocks")?, field(from, "tokens_per_entry")?);
    for tensor in tensors.iter_mut().filter(|tensor| tensor.group == index) {
        // An opaque block with no token axis is one entry.
        let opaque = tokens.filter(|_| whole_blocks && !tensor.has_tokens);
        let entry = tensor.tokens_per_entry.or(opaque).unwrap_or(entry);
        tensor.view = tensor.view.clone().with_tokens_per_entry(entry);
    }
    let mut members = tensors.iter().filter(|tensor| tensor.group == index);
    let first = members.next().ok_or_else(|| invalid(format!("group {index} has no tensor")))?;
    let mut group = about(&first.name, || Ok(first.view.group(tokens)?))?;
    for other in members {
        let theirs = about(&other.name, || Ok(other.view.group(tokens)?))?;
        let size = |it: &Group| format!("{} blocks of {} tokens", it.blocks, it.tokens_per_block);
        let (theirs, ours) = (size(&theirs), size(&group));
        if blocks.is_none() && theirs != ours {
            return Err(invalid(format!(
                "{}: it has {theirs}, but {} has {ours}",
                other.name, first.name
            )));
        }
    }
    group.blocks = blocks.unwrap_or(group.blocks);
    (group.whole_blocks, group.tokens_per_entry) = (whole_blocks, entry);
    group.lifetime =
        match (field(from, "recurrent")?, field(from, "window")?, field(from, "sinks")?) {
            (false, None, 0) => Lifetime::Full,
            (false, Some(tokens), sinks) => Lifetime::Window { tokens, sinks },
            (true, None, 0) => Lifetime::Recurrent,
            _ => {
                return Err(invalid(format!(
                    "group {index}: sinks need a window, and recurrent state has neither"
                )));
            }
        };
    let (index, count) = field(from, "stripe")?;
    group.stripe = Stripe::new(index, count);
    group.shares_blocks_with = field(from, "shares_blocks_with")?;
    Ok(group)
}

/// Tensors whose extents meet, which are therefore views of one allocation.
struct Extent {
    start: u64,
    end: u64,
    owners: Vec<Py<PyAny>>,
    /// The allocation, if it is kvferry's. Peers map it whole, so the extent is all of it.
    shared: Option<Arc<Region>>,
    name: String,
}

#[pyclass(frozen, module = "kvferry._native")]
pub struct Pool(pub kvferry::Pool);

#[pymethods]
impl Pool {
    #[new]
    fn new<'py>(
        py: Python<'py>,
        tensors: Vec<(String, Object<'py>, Object<'py>)>,
        groups: Vec<Object<'_>>,
        shared: Vec<PyRef<'_, SharedMemory>>,
    ) -> Result<Self> {
        let read = |(name, from, exported): (String, _, _)| {
            about(&name, || Tensor::read(&name, &from, &exported))
        };
        let mut tensors = tensors.into_iter().map(read).collect::<Result<Vec<_>>>()?;
        let first = tensors.first().ok_or_else(|| invalid("a pool needs a tensor".into()))?;
        let memory = first.array.memory;
        if let Some(Tensor { name, .. }) = tensors.iter().find(|it| it.array.memory != memory) {
            return Err(invalid(format!("{name} and {} are on different devices", first.name)));
        }
        let groups =
            groups.iter().enumerate().map(|(index, from)| group(index, from, &mut tensors));
        let groups = groups.collect::<Result<Vec<_>>>()?;

        tensors.sort_by_key(|tensor| tensor.array.address);
        let (mut extents, mut buffers) = (Vec::<Extent>::new(), Vec::new());
        for Tensor { name, view, group, array, owner, .. } in tensors {
            let (start, end) = (array.address, array.end());
            if extents.last().is_none_or(|last| last.end <= start) {
                let shared = shared.iter().find(|it| it.contains(memory, start, end));
                let (start, end) =
                    shared.map_or((start, end), |it| (it.address(), it.address() + it.0.bytes()));
                let shared = shared.map(|it| it.0.clone());
                extents.push(Extent { start, end, owners: Vec::new(), shared, name: name.clone() });
            }
            let region = extents.len() - 1;
            let extent = &mut extents[region];
            extent.end = extent.end.max(end);
            extent.owners.push(owner);
            let view = view.at(region as u32, start - extent.start);
            buffers.extend(about(&name, || {
                let missing = || invalid(format!("there is no group {group}"));
                Ok(view.buffers(group as u32, groups.get(group).ok_or_else(missing)?)?)
            })?);
        }
        // Addresses differ from run to run, and the layout's order should not.
        buffers.sort_by_key(|buffer| (buffer.layer, buffer.role));
        let layout = Layout::new(groups, buffers)?;
        py.detach(|| {
            let regions = extents.into_iter().map(|Extent { start, end, owners, shared, name }| {
                let (address, bytes) = (start as *mut u8, end - start);
                // SAFETY: a capsule or a region keeps its memory alive and writable, the maker of
                // an `UnsafeMemory` vouches for the same, and extents are disjoint. The package's
                // documentation binds the engine to the rest.
                let region = unsafe {
                    match shared.filter(|whole| whole.bytes() == bytes) {
                        Some(whole) => Region::from_raw(memory, address, bytes, whole),
                        None => Region::from_raw(memory, address, bytes, owners),
                    }
                };
                about(&name, || Ok(region?))
            });
            Ok(Self(kvferry::Pool::from_regions(layout, regions.collect::<Result<_>>()?)?))
        })
    }

    pub fn device(&self) -> Option<u32> {
        match self.0.regions()[0].memory() {
            Memory::Cuda(ordinal) => Some(ordinal),
            _ => None,
        }
    }
}
