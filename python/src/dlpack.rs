//! Reads a DLPack capsule, of version 1 or from before it, and leaves it unconsumed: its own
//! destructor then frees the tensor, with the GIL held.

use kvferry::{Element, Memory};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::array::{Array, dense_strides, item_bytes};
use crate::error::{Result, invalid};

const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    _version: [u32; 2],
    _manager_and_deleter: [usize; 2],
    flags: u64,
    tensor: DlTensor,
}

/// `DLTensor`, with the structures inside it laid out in place. A legacy capsule starts with one.
#[repr(C)]
struct DlTensor {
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

pub fn read(capsule: &Bound<'_, PyCapsule>) -> Result<Array> {
    if let Ok(legacy) = capsule.pointer_checked(Some(c"dltensor")) {
        // It has no flags: its producer must refuse to export what is read-only.
        // SAFETY: a capsule with this name starts so, and its structure lives as long as it does.
        return unsafe { legacy.cast::<DlTensor>().as_ref() }.array();
    }
    let pointer = capsule.pointer_checked(Some(c"dltensor_versioned"));
    let pointer = pointer.map_err(|_| invalid("its capsule is not an unused DLPack one".into()))?;
    // SAFETY: in every version, the structure of a capsule with this name starts so.
    let major = unsafe { pointer.cast::<u32>().read() };
    if major != 1 {
        return Err(invalid(format!("it speaks DLPack {major}, not 1")));
    }
    // SAFETY: this is version 1's structure, which lives as long as the capsule.
    let versioned = unsafe { pointer.cast::<Versioned>().as_ref() };
    if versioned.flags & (READ_ONLY | IS_COPIED) != 0 {
        return Err(invalid("it is read-only".into()));
    }
    versioned.tensor.array()
}

impl DlTensor {
    fn array(&self) -> Result<Array> {
        let element = self.element()?;
        let axes = |values: *const i64| -> Result<Vec<u64>> {
            // SAFETY: the shape, and the strides unless they are null, have an entry for each axis.
            let read = |axis| u64::try_from(unsafe { values.offset(axis).read() }).ok();
            let all: Option<_> = (0..self.ndim as isize).map(read).collect();
            all.ok_or_else(|| invalid("it has a negative stride".into()))
        };
        let shape = axes(self.shape)?;
        let in_bytes = |items: u64| items.saturating_mul(item_bytes(element));
        let strides = match self.strides.is_null() {
            true => dense_strides(&shape, element),
            false => axes(self.strides)?.into_iter().map(in_bytes).collect(),
        };
        let address = (self.data as u64).saturating_add(self.byte_offset);
        Ok(Array { memory: self.memory()?, address, element, shape, strides })
    }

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
