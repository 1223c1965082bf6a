//! Measures the models alone against a sample of the mutants that cargo-mutants lists for the core.
//!
//! All are compiled into one checker. A mutant is a changed copy of its function's body, which the
//! function runs in place of its own when that mutant is switched on.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::ops::Range;

use serde::Deserialize;
use sha2::{Digest, Sha256};

use crate::copy::{Checker, Result, core};
use crate::{catalog, groups, links, polls, schedule};

/// Larger models are left out, since a survivor costs a whole search of each.
const MAX_STATES: usize = 200_000;

/// A line and a character in it, both counted from 1.
#[derive(Clone, Copy, Debug, Deserialize)]
struct Position {
    line: usize,
    column: usize,
}

#[derive(Clone, Copy, Debug, Deserialize)]
struct Span {
    start: Position,
    end: Position,
}

impl Span {
    fn bytes(self, text: &str) -> Range<usize> {
        let offset = |Position { line, column }| {
            let start: usize = text.split_inclusive('\n').take(line - 1).map(str::len).sum();
            start + text[start..].chars().take(column - 1).map(char::len_utf8).sum::<usize>()
        };
        offset(self.start)..offset(self.end)
    }
}

#[derive(Debug, Deserialize)]
struct Function {
    return_type: String,
    span: Span,
}

/// One entry of `cargo mutants --list --json`.
#[derive(Debug, Deserialize)]
pub struct Mutant {
    /// Its place, and what it changes. It is also the name that switches it on.
    pub name: String,
    file: String,
    /// Absent in a constant, which cannot be switched at run time.
    function: Option<Function>,
    span: Span,
    replacement: String,
}

impl Mutant {
    fn core_file(&self) -> &str {
        self.file.trim_start_matches("src/proto/")
    }

    /// The small models that run its part of the core: family by family, and smallest first.
    pub fn models(&self) -> Vec<&'static str> {
        let groups = groups::MODELS.iter().map(|it| (it.states, it.name));
        let requests = catalog::all().map(|it| (it.states, it.name)).chain(groups).collect();
        let links = links::MODELS.iter().map(|it| (it.states, it.name)).collect();
        let polls = polls::MODELS.iter().map(|it| (it.states, it.name)).collect();
        let families: Vec<Vec<_>> = match self.core_file() {
            file if file.starts_with("link/") => vec![links],
            file if file.starts_with("schedule/") => {
                vec![schedule::MODELS.iter().map(|it| (it.states, it.name)).collect()]
            }
            "endpoint.rs" | "outcomes.rs" | "rounds.rs" => vec![polls],
            _ => vec![requests, polls, links],
        };
        let small = |mut family: Vec<_>| {
            family.sort_unstable();
            family.into_iter().take_while(|&(states, _)| states <= MAX_STATES)
        };
        families.into_iter().flat_map(small).map(|(_, name)| name).collect()
    }
}

/// Orders mutants by a hash of the seed, the file and the change. Line numbers are left out, so
/// an edit of the core leaves most of a sample as it was.
fn shuffle(mutants: &mut [Mutant], seed: u64) {
    let mut seen = BTreeMap::<String, usize>::new();
    let mut keys = BTreeMap::new();
    for Mutant { name, file, .. } in &*mutants {
        let change = name.split_once(": ").map_or(name.as_str(), |it| it.1);
        let text = format!("{seed} {file} {change}");
        let nth = seen.entry(text.clone()).and_modify(|count| *count += 1).or_insert(1);
        keys.insert(name.clone(), Sha256::digest(format!("{text} {nth}")));
    }
    mutants.sort_by_key(|mutant| keys[&mutant.name]);
}

/// The files with these mutants in them, and the lines that each mutant takes up.
type Mutated = (BTreeMap<String, String>, Vec<Range<usize>>);

fn mutate(mutants: &[Mutant]) -> Result<Mutated> {
    let (mut files, mut lines) = (BTreeMap::new(), vec![0..0; mutants.len()]);
    for file in mutants.iter().map(Mutant::core_file).collect::<BTreeSet<_>>() {
        let text = fs::read_to_string(core().join(file))?;
        let mut bodies: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (index, mutant) in mutants.iter().enumerate().filter(|it| it.1.core_file() == file) {
            let function = mutant.function.as_ref().ok_or("a mutant outside a function")?;
            let Range { start, end } = function.span.bytes(&text);
            let name = start + text[start..].find("fn ").ok_or("a function without `fn`")?;
            // Unlike a pattern's among the parameters, the body's brace ends its line.
            let brace = name + text[name..].find("{\n").ok_or("a function without a body")?;
            let opaque = function.return_type.starts_with("-> impl");
            bodies.entry((brace, end, opaque)).or_default().push(index);
        }
        let (mut edited, mut copied) = (String::new(), 0);
        for ((brace, end, opaque), own) in bodies {
            // Two bodies that return `impl Iterator` have different types until they are collected.
            let (open, close) =
                if opaque { ("Vec::from_iter(", ").into_iter()") } else { ("", "") };
            edited += text.get(copied..brace).ok_or("mutants in nested functions")?;
            edited += "{\n";
            for index in own {
                let (mutant, first) = (&mutants[index], edited.lines().count() + 1);
                let span = mutant.span.bytes(&text);
                let body = [&text[brace..span.start], &mutant.replacement, &text[span.end..end]];
                let (switch, body) = (&mutant.name, body.join(" "));
                edited +=
                    &format!("if crate::seeded({switch:?}) {{ return {open}{body}{close}; }}\n");
                lines[index] = first..edited.lines().count() + 1;
            }
            edited += &format!("{open}{}{close} }}", &text[brace..end]);
            copied = end;
        }
        files.insert(file.to_owned(), edited + &text[copied..]);
    }
    Ok((files, lines))
}

/// Shuffles the mutants, and builds a checker with the first `count` of them that compile.
pub fn sample(mut mutants: Vec<Mutant>, seed: u64, count: usize) -> Result<(Checker, Vec<Mutant>)> {
    mutants.retain(|mutant| mutant.function.is_some());
    shuffle(&mut mutants, seed);
    // About one in three does not compile.
    mutants.truncate(count.saturating_mul(2));
    loop {
        let (files, lines) = mutate(&mutants)?;
        let messages = match Checker::build("mutants", &files, 1)? {
            Ok(checker) => {
                mutants.truncate(count);
                return Ok((checker, mutants));
            }
            Err(messages) => messages,
        };
        let errors = messages.lines().filter_map(|message| {
            let mut place = message.split_once(": error")?.0.split(':');
            Some((place.next()?, place.next()?.parse().ok()?))
        });
        let (errors, before): (Vec<(&str, usize)>, _) = (errors.collect(), mutants.len());
        let mut lines = lines.iter();
        mutants.retain(|mutant| {
            let own = lines.next().expect("each mutant has its lines");
            !errors.iter().any(|(file, line)| *file == mutant.file && own.contains(line))
        });
        if mutants.len() == before {
            return Err(messages.into());
        }
    }
}
