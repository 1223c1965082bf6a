//! A second checker, built from a copy of the repository whose core has been edited.
//!
//! Each edit sits behind `crate::seeded(NAME)`, so one build serves for all of them.

use std::collections::BTreeMap;
use std::error::Error;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fmt, fs};

pub(crate) type Result<T> = std::result::Result<T, Box<dyn Error>>;

const SWITCH: &str = r#"
fn seeded(fault: &str) -> bool {
    static ON: std::sync::LazyLock<Option<String>> =
        std::sync::LazyLock::new(|| std::env::var("SEEDED_FAULT").ok());
    ON.as_deref() == Some(fault)
}
"#;

/// An edit may make a model endless, so each search has this much processor time and memory.
const LIMITS: [&str; 2] = ["--cpu=600", "--as=4000000000"];

pub(crate) fn repository() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))
}

pub(crate) fn core() -> PathBuf {
    repository().join("src/proto")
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

/// What a search of some models found.
#[derive(Debug)]
pub enum Finding {
    /// A property is broken.
    Broken {
        /// The first model that breaks one.
        model: String,
        /// Its name.
        property: String,
        /// A run that breaks it.
        evidence: String,
    },
    /// Every property holds in every state.
    Nothing,
    /// The checker crashed or reached a limit, and said this.
    Unfinished(String),
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Broken { model, property, .. } => write!(f, "`{model}` fails `{property}`"),
            Self::Nothing => write!(f, "no property is broken"),
            Self::Unfinished(why) => write!(f, "the search did not finish ({why})"),
        }
    }
}

/// A checker whose core has edits, each switched off.
#[derive(Debug)]
pub struct Checker(PathBuf);

impl Checker {
    /// Builds it beside the running one, so that the two share their dependencies. `edited` has
    /// files of the core by name. The inner error has the compiler's messages, one on a line.
    pub(crate) fn build(
        name: &str,
        edited: &BTreeMap<String, String>,
        opt_level: u8,
    ) -> Result<std::result::Result<Self, String>> {
        let running = std::env::current_exe()?;
        let target = running.ancestors().nth(2).ok_or("run this with `cargo run`")?;
        let (tree, root) = (target.join(name), repository());
        let read = |file: &str| fs::read_to_string(root.join(file));
        // Another version keeps this build's artefacts apart from the real ones.
        let version = format!("\nversion = \"{}", env!("CARGO_PKG_VERSION"));
        let manifest = read("Cargo.toml")?.replace(&version, &format!("{version}+{name}"));
        let binary = format!("\n[[bin]]\nname = \"{name}-checker\"\npath = \"src/main.rs\"\n");
        let own = [
            ("Cargo.toml", manifest),
            ("Cargo.lock", read("Cargo.lock")?),
            ("models/Cargo.toml", read("models/Cargo.toml")? + &binary),
            ("src/lib.rs", read("src/lib.rs")? + SWITCH),
        ];
        let own = own.into_iter().map(|(file, text)| (tree.join(file), text));
        let core = edited.iter().map(|(file, it)| (tree.join("src/proto").join(file), it.clone()));
        if tree.exists() {
            fs::remove_dir_all(&tree)?;
        }
        mirror(root, &tree, &own.chain(core).collect())?;
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args(["build", "--quiet", "--offline", "--release", "--package", "kvferry-models"]);
        cargo.args(["--message-format", "short"]);
        for package in ["kvferry", "kvferry-models"] {
            cargo.arg(format!("--config=profile.release.package.{package}.opt-level={opt_level}"));
        }
        let built = cargo.arg("--target-dir").arg(target).current_dir(&tree).output()?;
        Ok(match built.status.success() {
            true => Ok(Self(target.join(format!("release/{name}-checker")))),
            false => Err(String::from_utf8(built.stderr)?),
        })
    }

    /// Runs `find` with one edit switched on.
    pub fn find(&self, edit: &str, models: &[&str], flags: &[&str]) -> Result<Finding> {
        let mut checker = Command::new("prlimit");
        checker.args(LIMITS).arg(&self.0).arg("find").args(models).args(flags);
        let output = checker.env("SEEDED_FAULT", edit).output()?;
        let text = String::from_utf8(output.stdout)?;
        let found = text.split_once(' ').and_then(|it| Some((it.0, it.1.split_once('\n')?)));
        Ok(match found {
            Some((model, (property, evidence))) => Finding::Broken {
                model: model.into(),
                property: property.into(),
                evidence: evidence.into(),
            },
            None if output.status.success() => Finding::Nothing,
            None => {
                let said = String::from_utf8_lossy(&output.stderr);
                let said: Vec<_> = said.trim().lines().take(2).collect();
                Finding::Unfinished(format!("{}; {}", output.status, said.join(" ")))
            }
        })
    }
}
