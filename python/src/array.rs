//! The memory behind a tensor.

use kvferry::{Element, Memory};
use pyo3::types::PyCapsule;

use crate::arguments::{Object, field};
use crate::dlpack;
use crate::error::{Result, invalid};

/// Writable memory, valid while the object that it was read from lives.
pub struct Array {
    pub memory: Memory,
    pub address: u64,
    pub element: Element,
    pub shape: Vec<u64>,
    /// In bytes.
    pub strides: Vec<u64>,
}

/// The bytes of one step along an array's innermost axis.
pub fn item_bytes(element: Element) -> u64 {
    element.bits().div_ceil(8).into()
}

/// The strides of a row-major array with no gaps.
pub fn dense_strides(shape: &[u64], element: Element) -> Vec<u64> {
    let inner = |axis: usize| shape[axis + 1..].iter().copied();
    (0..shape.len())
        .map(|axis| inner(axis).fold(item_bytes(element), u64::saturating_mul))
        .collect()
}

impl Array {
    /// Reads a DLPack capsule or an `UnsafeMemory`.
    pub fn read(from: &Object<'_>) -> Result<Self> {
        let mut array = match from.cast::<PyCapsule>() {
            Ok(capsule) => dlpack::read(capsule)?,
            Err(_) => Self::described(from)?,
        };
        // Producers give an axis of length 1 any stride, which could spoil the alignment of copies.
        for (stride, &length) in array.strides.iter_mut().zip(&array.shape) {
            *stride *= u64::from(length > 1);
        }
        Ok(array)
    }

    fn described(from: &Object<'_>) -> Result<Self> {
        let element = field::<String>(from, "dtype")?.parse()?;
        let shape: Vec<u64> = field(from, "shape")?;
        let strides: Option<_> = field(from, "strides")?;
        let strides = strides.unwrap_or_else(|| dense_strides(&shape, element));
        let memory = match (field(from, "device")?, field::<Option<u32>>(from, "pinned_for")?) {
            (None, _) => Memory::Host,
            (Some(ordinal), None) => Memory::Cuda(ordinal),
            _ => return Err(invalid("it is on a GPU, so it cannot be pinned host memory".into())),
        };
        Ok(Self { memory, address: field(from, "address")?, element, shape, strides })
    }

    /// The address after its last byte.
    pub fn end(&self) -> u64 {
        let first = self.address.saturating_add(item_bytes(self.element));
        let axes = self.shape.iter().zip(&self.strides);
        let reaches = axes.map(|(length, stride)| length.saturating_sub(1).saturating_mul(*stride));
        reaches.fold(first, u64::saturating_add)
    }
}
