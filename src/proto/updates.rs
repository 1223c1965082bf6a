//! The difference between two versions of a send's block tables.

use super::{TableUpdate, Tables};

/// For each group that differs, the stretch from its first changed entry to its last.
pub(super) fn between(old: &Tables, new: &Tables) -> Vec<TableUpdate> {
    let changes = (0..).zip(old.iter().zip(new)).filter_map(|(group, (old, new))| {
        let entries = || old.iter().zip(new);
        let first = entries().position(|(old, new)| old != new)?;
        let last = entries().rposition(|(old, new)| old != new)?;
        Some(TableUpdate { group, first: first as u32, blocks: new[first..=last].to_vec() })
    });
    changes.collect()
}

/// `None` if an update reaches outside the tables.
pub(super) fn apply(tables: &Tables, updates: &[TableUpdate]) -> Option<Tables> {
    let mut tables = tables.clone();
    for TableUpdate { group, first, blocks } in updates {
        let rest = tables.get_mut(*group as usize)?.get_mut(*first as usize..)?;
        rest.get_mut(..blocks.len())?.copy_from_slice(blocks);
    }
    Some(tables)
}
