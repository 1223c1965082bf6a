//! Shows that the checks bite: faults are seeded in a copy of the core, and each must break the
//! property that it names.
//!
//! All of them are compiled into one checker, behind a switch, so the copy is built once.

mod faults;

use std::collections::BTreeMap;
use std::error::Error;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

pub use faults::FAULTS;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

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
    FAULTS.iter().chain(crate::links::FAULTS).chain(crate::polls::FAULTS)
}

const SWITCH: &str = r#"
fn seeded(fault: &str) -> bool {
    static ON: std::sync::LazyLock<Option<String>> =
        std::sync::LazyLock::new(|| std::env::var("SEEDED_FAULT").ok());
    ON.as_deref() == Some(fault)
}
"#;

fn repository() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))
}

/// The files of `src/proto` that faults touch, with every fault seeded.
pub fn edited() -> Result<BTreeMap<&'static str, String>> {
    let mut files = BTreeMap::new();
    for fault in all() {
        for &[file, old, new] in fault.edits {
            let original = || fs::read_to_string(repository().join("src/proto").join(file));
            let text: String = files.remove(file).map_or_else(original, Ok)?;
            let found = text.matches(old).count();
            if found != 1 {
                return Err(format!("{}: {file} has `{old}` {found} times", fault.name).into());
            }
            let on = format!("crate::seeded({:?})", fault.name);
            files.insert(file, text.replace(old, &new.replace("$on", &on).replace("$old", old)));
        }
    }
    Ok(files)
}

/// Makes `to` a tree of links to `from`, except for the files in `own`.
fn mirror(from: &Path, to: &Path, own: &BTreeMap<PathBuf, String>) -> Result<()> {
    if let Some(text) = own.get(to) {
        return Ok(fs::write(to, text)?);
    }
    if !own.keys().any(|path| path.starts_with(to)) {
        return Ok(symlink(from, to)?);
    }
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from)? {
        let name = entry?.file_name();
        if name != "target" && name != ".git" {
            mirror(&from.join(&name), &to.join(&name), own)?;
        }
    }
    Ok(())
}

/// A checker whose core has every fault, each switched off.
#[derive(Debug)]
pub struct Checker(PathBuf);

impl Checker {
    /// Builds it beside the running one, so that the two share their dependencies.
    pub fn build() -> Result<Self> {
        let running = std::env::current_exe()?;
        let target = running.ancestors().nth(2).ok_or("run this with `cargo run`")?;
        let (tree, root) = (target.join("seeded"), repository());
        let read = |file: &str| fs::read_to_string(root.join(file));
        // Another version keeps this build's artefacts apart from the real ones.
        let version = format!("\nversion = \"{}", env!("CARGO_PKG_VERSION"));
        let manifest = read("Cargo.toml")?.replace(&version, &format!("{version}+seeded"));
        let binary = "\n[[bin]]\nname = \"seeded-checker\"\npath = \"src/main.rs\"\n";
        let own = [
            ("Cargo.toml", manifest),
            ("Cargo.lock", read("Cargo.lock")?),
            ("models/Cargo.toml", read("models/Cargo.toml")? + binary),
            ("src/lib.rs", read("src/lib.rs")? + SWITCH),
        ];
        let own = own.into_iter().map(|(file, text)| (tree.join(file), text));
        let core =
            edited()?.into_iter().map(|(file, text)| (tree.join("src/proto").join(file), text));
        if tree.exists() {
            fs::remove_dir_all(&tree)?;
        }
        mirror(root, &tree, &own.chain(core).collect())?;
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args(["build", "--quiet", "--offline", "--release", "--package", "kvferry-models"]);
        // The faults are found in small models, so compiling is most of the work.
        for package in ["kvferry", "kvferry-models"] {
            cargo.args(["--config", &format!("profile.release.package.{package}.opt-level=0")]);
        }
        let built = cargo.arg("--target-dir").arg(target).current_dir(&tree).output()?;
        if !built.status.success() {
            return Err(String::from_utf8_lossy(&built.stderr).into());
        }
        Ok(Self(target.join("release/seeded-checker")))
    }

    /// Checks a model with one fault on, or none. Returns what failed, and the counterexample.
    pub fn check(&self, model: &str, fault: Option<&str>) -> Result<(Vec<String>, String)> {
        let mut checker = Command::new(&self.0);
        checker.args(["check", "--json", model]).env("SEEDED_FAULT", fault.unwrap_or_default());
        let output = checker.output()?;
        let mut report: serde_json::Value = serde_json::from_slice(&output.stdout)?;
        let failed = serde_json::from_value(report["models"][0]["failed"].take())?;
        Ok((failed, String::from_utf8(output.stderr)?))
    }
}
