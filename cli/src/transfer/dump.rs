//! Writes a raw pool as a safetensors file.

use std::path::Path;

use anyhow::Result;
use kvferry::{Geometry, Layout, Lifetime};
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use crate::image::{Grid, Table};
use crate::job::Axes;

pub fn write(
    path: &Path,
    model: &Geometry,
    layout: &Layout,
    axes: Axes,
    raw: &[u8],
    tables: &[Table],
) -> Result<()> {
    let encode = |table: &Table| -> Vec<u8> {
        table.iter().flat_map(|block| block.map_or(-1, |it| it as i32).to_le_bytes()).collect()
    };
    let tables: Vec<_> = tables.iter().map(encode).collect();
    let mut tensors = Vec::new();
    for (group, table) in layout.groups().iter().zip(&tables) {
        let name = match group.lifetime {
            Lifetime::Window { tokens, .. } if has_another_window(model, tokens) => {
                format!("block_table.window.{tokens}")
            }
            Lifetime::Window { .. } => "block_table.window".into(),
            Lifetime::Recurrent => "block_table.recurrent".into(),
            _ => "block_table".into(),
        };
        let view = TensorView::new(Dtype::I32, vec![table.len() / size_of::<i32>()], table)?;
        tensors.push((name, view));
    }
    for buffer in layout.buffers() {
        let grid = Grid::of(layout, buffer, axes);
        let (heads, tokens) = (grid.heads.len(), grid.block_tokens as usize);
        let (outer, inner) = if axes == Axes::Hnd { (heads, tokens) } else { (tokens, heads) };
        let shape = vec![grid.blocks as usize, outer, inner, buffer.head_dim as usize];
        let dtype = serde_json::from_value(buffer.element.name().to_uppercase().into())?;
        let view = TensorView::new(dtype, shape, &raw[buffer.offset as usize..][..grid.bytes()])?;
        tensors.push((format!("layers.{}.{}", buffer.layer, buffer.role), view));
    }
    Ok(safetensors::serialize_to_file(tensors, None, path)?)
}

fn has_another_window(model: &Geometry, length: u32) -> bool {
    let mut lifetimes = model.tensors().iter().map(|tensor| tensor.lifetime);
    lifetimes.any(|it| matches!(it, Lifetime::Window { tokens, .. } if tokens != length))
}
