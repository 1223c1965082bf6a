//! Shows that the checks bite: faults are seeded in a copy of the core, and each must break the
//! property that it names.
//!
//! All of them are compiled into one checker, behind a switch, so the copy is built once.

mod faults;
mod features;

use std::collections::BTreeMap;
use std::fs;

use crate::copy::{Result, core};
use crate::{groups, links, polls, schedule};

pub use crate::copy::{Checker, Finding};

/// A bug that the models must find.
#[derive(Debug)]
pub struct Seeded {
    /// What is wrong.
    pub name: &'static str,
    /// A model that finds it.
    pub model: &'static str,
    /// The property that fails.
    pub breaks: &'static str,
    pub(crate) edits: &'static [[&'static str; 3]],
}

/// The seeded faults of every family of models.
pub fn all() -> impl Iterator<Item = &'static Seeded> {
    let requests = faults::FAULTS.iter().chain(features::FAULTS);
    requests.chain(
        [links::FAULTS, polls::FAULTS, groups::FAULTS, schedule::FAULTS].into_iter().flatten(),
    )
}

/// The files of `src/proto` that faults touch, with every fault seeded. The error lists each edit
/// that no longer fits the core's text.
pub fn edited() -> Result<BTreeMap<String, String>> {
    let (mut files, mut misfits) = (BTreeMap::new(), Vec::new());
    for fault in all() {
        for &[file, old, new] in fault.edits {
            let original = || fs::read_to_string(core().join(file));
            let text: String = files.remove(file).map_or_else(original, Ok)?;
            let found = text.matches(old).count();
            if found != 1 {
                misfits.push(format!("{}: {file} has `{old}` {found} times", fault.name));
            }
            let on = format!("crate::seeded({:?})", fault.name);
            files.insert(
                file.to_owned(),
                text.replace(old, &new.replace("$on", &on).replace("$old", old)),
            );
        }
    }
    if misfits.is_empty() { Ok(files) } else { Err(misfits.join("\n").into()) }
}

/// Builds a checker with every fault.
pub fn checker() -> Result<Checker> {
    // The faults are found in small models, so compiling is most of the work.
    Ok(Checker::build("seeded", &edited()?, 0)??)
}
