//! Rewrites a model's pinned state count, in its catalog and in the manual.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use crate::copy::{Result, repository};

fn files(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let mut found = Vec::new();
    for entry in fs::read_dir(path)? {
        found.extend(files(&entry?.path())?);
    }
    Ok(found)
}

/// The number in the first `states` field after a model's name.
fn in_catalog(text: &str, model: &str) -> Option<Range<usize>> {
    let (_, rest) = text.split_once(&format!("name: {model:?},"))?;
    let (_, rest) = rest.split_once("states: ")?;
    let start = text.len() - rest.len();
    Some(start..start + rest.find(|it: char| !it.is_ascii_digit() && it != '_')?)
}

/// The last cell of a model's row.
fn in_manual(text: &str, model: &str) -> Option<Range<usize>> {
    let row = text.find(&format!("\n| `{model}` |"))?;
    let end = row + text[row..].find(" |\n")?;
    Some(text[..end].rfind("| ")? + 2..end)
}

fn grouped(number: usize, separator: char) -> String {
    match number / 1000 {
        0 => number.to_string(),
        thousands => format!("{}{separator}{:03}", grouped(thousands, separator), number % 1000),
    }
}

/// Replaces what `find` finds in the first file at or under `path` that has it.
fn replace(path: &str, find: impl Fn(&str) -> Option<Range<usize>>, count: &str) -> Result<bool> {
    for file in files(&repository().join(path))? {
        let mut text = fs::read_to_string(&file)?;
        let Some(place) = find(&text) else { continue };
        // Writing an unchanged catalog would make cargo build the checker again.
        if text[place.clone()] != *count {
            text.replace_range(place, count);
            fs::write(file, text)?;
        }
        return Ok(true);
    }
    Ok(false)
}

/// Pins a model's state count. It fails if the catalog or the manual does not list the model.
pub fn pin(model: &str, states: usize) -> Result<()> {
    let listed = replace("models/src", |it| in_catalog(it, model), &grouped(states, '_'))?
        && replace("docs/verification.md", |it| in_manual(it, model), &grouped(states, ','))?;
    if listed { Ok(()) } else { Err(format!("`{model}` has no count to replace").into()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_count_is_found_by_its_models_whole_name() {
        let catalog =
            r#"{ name: "ab", states: 1, ..A }, { name: "a", ctx: 2, states: 2_000, ..A }"#;
        assert_eq!(&catalog[in_catalog(catalog, "a").unwrap()], "2_000");
        let manual = "\n| `ab` | 2 | 1 |\n| `a` | | Two parts | 2,000 |\n| `b` | 3 |\n";
        assert_eq!(&manual[in_manual(manual, "a").unwrap()], "2,000");
        assert_eq!((in_catalog(catalog, "b"), in_manual(manual, "c")), (None, None));
        assert_eq!([grouped(7, ','), grouped(1_002_030, '_')], ["7", "1_002_030"]);
    }
}
