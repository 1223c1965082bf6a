//! Keeps the state tables of PROTOCOL.md true.

use super::*;

type Row = (&'static str, fn(Link) -> Input);

const SHARED: [Row; 6] = [
    ("link is lost", link_down),
    ("cancel", |_| cancel()),
    ("handle is dropped", |_| Input::Abandon(FIRST)),
    ("deadline", |_| deadline()),
    ("drain timer", |_| Input::Expired(Timer::Drain(FIRST))),
    ("stop", |_| stop()),
];

fn cell(mut rank: Rank, input: Input) -> String {
    let stance = |rank: &Rank| match (rank.core.stage(FIRST), rank.core.ballot().pop()) {
        (None, _) => "ends".into(),
        (Some(Stage::Voting), Some(Vote { stance: Stance::Done(_), .. })) => "Voting (done)".into(),
        (Some(Stage::Voting), _) => "Voting (failed)".into(),
        (Some(stage), _) => format!("{stage:?}"),
    };
    let (before, said) = (stance(&rank), rank.step(input));
    let frames = ["Ask", "Offer", "Read", "Sealed", "Withdraw", "Decline", "Revoke"];
    let sent = |frame: &&str| said.split(' ').any(|it| it.starts_with(&frame[..3].to_lowercase()));
    let mut notes = Vec::from_iter(Some(stance(&rank)).filter(|after| *after != before));
    notes.extend(frames.into_iter().filter(sent).map(|frame| format!("`{frame}`")));
    match said.as_str() {
        "stale" => ".".into(),
        _ if said.starts_with("sever") => "sever".into(),
        _ if notes.is_empty() => "ok".into(),
        _ => notes.join(", "),
    }
}

fn assert_documented(title: &str, states: &[(&str, Link, Rank)], rows: &[Row]) {
    let line = |first: &str, cells: Vec<String>| format!("| {first} | {} |\n", cells.join(" | "));
    let mut table = line(title, states.iter().map(|state| state.0.into()).collect());
    table += &format!("{}|\n", "|---".repeat(states.len() + 1));
    for (name, input) in rows.iter().chain(&SHARED) {
        let cells = states.iter().map(|(_, link, rank)| cell(rank.clone(), input(*link)));
        table += &line(name, cells.collect());
    }
    let documented = include_str!("../../../PROTOCOL.md").contains(&format!("\n{table}\n"));
    assert!(documented, "PROTOCOL.md should have:\n{table}");
}

#[test]
fn the_table_of_a_send_is_true() {
    let new = || Rank::voting(0, 2).sending();
    let asked = |link| new().after([ask(link, asking(0, 1))]);
    let offered = |link| asked(link).after([ready(Part::ALL)]);
    let states = [
        ("Offering: new", MAPPED, new()),
        ("Offering: asked, not ready", MAPPED, asked(MAPPED)),
        ("Offering: pushing", STREAM, offered(STREAM)),
        ("Offering: awaits Read", MAPPED, offered(MAPPED).after([served(MAPPED, 0)])),
        ("Draining", MAPPED, offered(MAPPED).after([cancel()])),
        ("Voting (done)", MAPPED, offered(MAPPED).after([served(MAPPED, 0), read(MAPPED, DIGEST)])),
    ];
    let rows: [Row; 7] = [
        ("all is ready", |_| ready(Part::ALL)),
        ("`Ask`, the same if repeated", |link| ask(link, asking(0, 1))),
        ("`Read`", |link| read(link, DIGEST)),
        ("`Withdraw`", |link| withdraw(link, PEER)),
        ("`Decline`", |link| decline(link, declining(0))),
        ("operation ends", |link| served(link, 0)),
        ("operation fails", |link| broken(served(link, 0))),
    ];
    assert_documented("Send", &states, &rows);
}

#[test]
fn the_table_of_a_receive_is_true() {
    let gated = || Rank::voting(0, 2).gated();
    let asked = || Rank::voting(0, 2).pulling(&[MAPPED]);
    let copying = || asked().after([whole_offer(MAPPED)]);
    let read = || copying().after([copied(MAPPED, 0)]);
    let states = [
        ("Gated", gated()),
        ("Locating", gated().after([Input::Writable(FIRST)])),
        ("Pulling: asked", asked()),
        ("Pulling: copying", copying()),
        ("Pulling: awaits Sealed", read()),
        ("Draining", copying().after([cancel()])),
        ("Voting (done)", read().after([sealed(MAPPED, DIGEST)])),
    ];
    let rows: [Row; 7] = [
        ("blocks are ready", |_| Input::Writable(FIRST)),
        ("links are ready", |link| Input::Located { attempt: FIRST, team: vec![link].into() }),
        ("`Offer` of all", whole_offer),
        ("`Sealed`", |link| sealed(link, DIGEST)),
        ("`Revoke`", revoked),
        ("operation ends", |link| copied(link, 0)),
        ("operation fails", |link| broken(copied(link, 0))),
    ];
    assert_documented("Receive", &states.map(|(name, rank)| (name, MAPPED, rank)), &rows);
}
