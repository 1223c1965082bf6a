//! Keeps PROTOCOL.md's rules, the code that cites them and their checks in step.

use std::collections::BTreeSet;
use std::path::Path;

use kvferry_models::{catalog, groups, links, polls, properties, schedule, seeded};

const PROTOCOL: &str = include_str!("../../PROTOCOL.md");
const VERIFICATION: &str = include_str!("../../docs/verification.md");

fn read_tree(path: &Path) -> String {
    match std::fs::read_dir(path) {
        Ok(entries) => entries.map(|entry| read_tree(&entry.unwrap().path())).collect(),
        Err(_) if path.extension() == Some("rs".as_ref()) => std::fs::read_to_string(path).unwrap(),
        Err(_) => String::new(),
    }
}

fn library() -> String {
    read_tree(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../src"))
}

/// Each number between these two marks, with the text that follows it.
fn numbered<'a>(text: &'a str, open: &str, close: &str) -> Vec<(usize, &'a str)> {
    let pieces = text.split(open).skip(1).filter_map(|piece| piece.split_once(close));
    pieces.filter_map(|(number, rest)| Some((number.parse().ok()?, rest))).collect()
}

fn rules() -> Vec<(usize, &'static str)> {
    numbered(PROTOCOL, "\n- **R", ".**")
}

#[test]
fn the_code_cites_every_rule_and_no_other() {
    let library = library();
    let cited: BTreeSet<_> = numbered(&library, " (R", ")").iter().map(|it| it.0).collect();
    let listed: Vec<_> = rules().iter().map(|rule| rule.0).collect();
    assert!(!listed.is_empty() && listed.iter().copied().eq(1..=listed.len()), "{listed:?}");
    assert_eq!(Vec::from_iter(cited), listed);
}

#[test]
fn every_rule_names_checks_that_exist() {
    // Tests in a nested module are indented.
    let tests = read_tree(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests"));
    let (code, mut named) = ((library() + &tests).replace("    ", ""), BTreeSet::new());
    for (number, text) in rules() {
        let (_, checks) = text.split_once("*Checks:*").unwrap_or_else(|| panic!("R{number}"));
        let checks: Vec<_> =
            checks.split('.').next().unwrap().split('`').skip(1).step_by(2).collect();
        assert!(!checks.is_empty(), "R{number} names no check");
        for check in checks {
            let marks = ["#[test]", "#[test]\n#[ignore = \"needs UCX\"]"];
            let is_test = marks.iter().any(|mark| code.contains(&format!("{mark}\nfn {check}()")));
            assert!(is_test || properties().contains(&check), "R{number} names {check}");
            named.insert(check);
        }
    }
    assert!(properties().iter().all(|property| named.contains(property)));
}

#[test]
fn the_manual_lists_every_model_property_and_seeded_fault() {
    let text = VERIFICATION.replace(',', "");
    let row = |name: &str| {
        let row = text.lines().find(|line| line.starts_with(&format!("| `{name}` |")));
        row.unwrap_or_else(|| panic!("no row for {name}"))
    };
    let models = catalog::all().map(|it| (it.name, it.states));
    let models = models.chain(links::MODELS.iter().map(|it| (it.name, it.states)));
    let models = models.chain(groups::MODELS.iter().map(|it| (it.name, it.states)));
    let models = models.chain(schedule::MODELS.iter().map(|it| (it.name, it.states)));
    for (name, states) in models.chain(polls::MODELS.iter().map(|it| (it.name, it.states))) {
        assert!(row(name).ends_with(&format!("| {states} |")), "{name}");
    }
    for fault in seeded::all() {
        assert!(row(fault.breaks).contains(&format!("`{}`", fault.name)), "{}", fault.name);
    }
}
