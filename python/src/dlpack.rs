//! Reads a DLPack 1.x capsule, and leaves it unconsumed: its own destructor then frees the tensor,
//! with the GIL held.

use kvferry::{Element, Memory};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::error::{Result, invalid};

const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;

/// `DLManagedTensorVersioned`, with the structures inside it laid out in place.
#[repr(C)]
struct Managed {
    _version: [u32; 2],
    _manager_and_deleter: [usize; 2],
    flags: u64,
    data: usize,
    device_type: i32,
    device_id: u32,
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// A writable tensor, valid while its capsule lives.
pub struct Exported {
    pub memory: Memory,
    pub address: u64,
    pub element: Element,
    pub shape: Vec<u64>,
    /// In bytes.
    pub strides: Vec<u64>,
}

impl Exported {
    pub fn read(capsule: &Bound<'_, PyCapsule>) -> Result<Self> {
        let pointer = capsule.pointer_checked(Some(c"dltensor_versioned"))?;
        // SAFETY: in every version, the structure of a capsule with this name starts so.
        let major = unsafe { pointer.cast::<u32>().read() };
        if major != 1 {
            return Err(invalid(format!("it speaks DLPack {major}, not 1")));
        }
        // SAFETY: this is version 1's structure, which lives as long as the capsule.
        let tensor = unsafe { pointer.cast::<Managed>().as_ref() };
        if tensor.flags & (READ_ONLY | IS_COPIED) != 0 {
            return Err(invalid("it is read-only".into()));
        }
        let element = tensor.element()?;
        let axes = |values: *const i64| -> Result<Vec<u64>> {
            // SAFETY: the shape, and the strides unless they are null, have an entry for each axis.
            let read = |axis| u64::try_from(unsafe { values.offset(axis).read() }).ok();
            let all: Option<_> = (0..tensor.ndim as isize).map(read).collect();
            all.ok_or_else(|| invalid("it has a negative stride".into()))
        };
        let shape = axes(tensor.shape)?;
        let row_major = |axis| shape[axis + 1..].iter().product();
        let steps = match tensor.strides.is_null() {
            true => (0..shape.len()).map(row_major).collect(),
            false => axes(tensor.strides)?,
        };
        // Producers give an axis of length 1 any stride, which could spoil the alignment of copies.
        let item = u64::from(element.bits().div_ceil(8));
        let stride =
            |(&length, step): (&u64, u64)| step.saturating_mul(item * u64::from(length > 1));
        let strides = shape.iter().zip(steps).map(stride).collect();
        let address = (tensor.data as u64).saturating_add(tensor.byte_offset);
        Ok(Self { memory: tensor.memory()?, address, element, shape, strides })
    }

    /// The address after its last byte.
    pub fn end(&self) -> u64 {
        let first = self.address.saturating_add(self.element.bits().div_ceil(8).into());
        let axes = self.shape.iter().zip(&self.strides);
        let reaches = axes.map(|(length, stride)| length.saturating_sub(1).saturating_mul(*stride));
        reaches.fold(first, u64::saturating_add)
    }
}

impl Managed {
    fn memory(&self) -> Result<Memory> {
        match self.device_type {
            // kDLCPU, and kDLCUDAHost, which is pinned.
            1 | 3 => Ok(Memory::Host),
            2 => Ok(Memory::Cuda(self.device_id)),
            other => Err(invalid(format!("its DLPack device type is {other}, not CPU or CUDA"))),
        }
    }

    fn element(&self) -> Result<Element> {
        Ok(match (self.code, self.bits, self.lanes) {
            (0, 8, 1) => Element::I8,
            (0, 16, 1) => Element::I16,
            (0, 32, 1) => Element::I32,
            (0, 64, 1) => Element::I64,
            (1, 8, 1) => Element::U8,
            (1, 16, 1) => Element::U16,
            (1, 32, 1) => Element::U32,
            (1, 64, 1) => Element::U64,
            (2, 16, 1) => Element::F16,
            (2, 32, 1) => Element::F32,
            (2, 64, 1) => Element::F64,
            (4, 16, 1) => Element::Bf16,
            (5, 64, 1) => Element::C64,
            (6, 8, 1) => Element::Bool,
            (10, 8, 1) => Element::F8E4M3,
            (11, 8, 1) => Element::F8E4M3Fnuz,
            (12, 8, 1) => Element::F8E5M2,
            (13, 8, 1) => Element::F8E5M2Fnuz,
            (14, 8, 1) => Element::F8E8M0,
            (17, 4, 2) => Element::F4,
            other => {
                return Err(invalid(format!("its DLPack type {other:?} is not supported")));
            }
        })
    }
}
