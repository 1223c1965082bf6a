//! Pins the wire format to PROTOCOL.md. Changing an example there needs a new wire version.

use std::collections::BTreeSet;
use std::sync::Arc;

use hmac::{Hmac, Mac};
use serde::de::DeserializeOwned;
use sha2::Sha256;

use crate::backend::host;
use crate::layout::{End, HeadRoute, Pairing, Plan, route};
use crate::proto::*;
use crate::wire::*;
use crate::{
    Aux, Buffer, Cause, Element, Error, Geometry, Group, Layout, Lifetime, Paging, Role, Shard,
};

const SPECIFICATION: &str = include_str!("../PROTOCOL.md");

/// The bytes of the example with this name.
pub(crate) fn example(name: &str) -> Vec<u8> {
    let mut rows =
        SPECIFICATION.lines().filter_map(|line| line.strip_prefix(&format!("| {name} | `")));
    let hex = rows.next().unwrap_or_else(|| panic!("no example of {name}"));
    let bytes = |word: &str| {
        let (byte, count) = word.split_once('*').unwrap_or((word, "1"));
        vec![u8::from_str_radix(byte, 16).unwrap(); count.parse().unwrap()]
    };
    hex.trim_end_matches("` |").split(' ').flat_map(bytes).collect()
}

fn frames() -> Vec<(&'static str, Frame)> {
    let (id, attempt, no) = (7, Attempt(300), || Error::new(Cause::Cancelled, "no"));
    let rank_id = RankId { instance: 171, rank: 1, size: 2 };
    let group = Group::new(8, 4).with_lifetime(Lifetime::Window { tokens: 6, sinks: 1 });
    let buffer = Buffer::new(2, Role::Value, Element::F16, 3).with_heads(4..6, 8);
    let layout = Arc::new(Layout::new(vec![group], vec![buffer.with_strides(48, 24, 6)]).unwrap());
    let members = Arc::new(vec![Member { address: "h:9".into(), layout: layout.clone() }]);
    let (preferred_chunk, largest_chunk) = (1 << 18, 1 << 20);
    let terms = Terms { connect_info: vec![0xEE], checksums: true, preferred_chunk, largest_chunk };
    let want = Arc::new(Want { tokens: 10, ranges: vec![vec![0..1, 5..10]] });
    let (epoch, receive) =
        (Some(TicketEpoch { instance: 205, stamp: 9 }), ReceiveName { id: 8, retry: 1 });
    let ask = Ask { id, attempt, epoch, rank_id, want, receive, prefix: true, version_1: false };
    let decline = Decline { id, epoch: None, instance: 171, reason: no(), receive, rank: Some(1) };
    let aux = Aux { first_tokens: vec![42], draft_tokens: vec![1, 2], opaque: vec![0xEE] };
    let tables = Some(Arc::new(vec![vec![None, Some(5)]]));
    let offer = Offer { tables, aux: Some(Arc::new(aux)), ..Offer::new(attempt, Part::ALL) };
    let updates = vec![TableUpdate { group: 0, first: 2, blocks: vec![Some(6)] }];
    let later = Offer {
        updates,
        send_tokens: Some(12),
        ..Offer::new(attempt, Part { layers: 0..3, tokens: 9 })
    };
    let seal = Seal { digest: 42, send: 4, confirm: true };
    let (magic, purpose) = (*b"KVFY", Purpose::Link);
    vec![
        ("Hello", Frame::Hello { magic, oldest: 1, newest: 1, purpose, nonce: [0x11; 32] }),
        ("Bye", Frame::Bye(no())),
        ("Challenge", Frame::Challenge { version: 1, nonce: [0x22; 32] }),
        ("Proof", Frame::Proof([0x33; 32])),
        ("Welcome", Frame::Welcome(rank_id)),
        ("Ping", Frame::Ping),
        ("Pong", Frame::Pong),
        ("Discover", Frame::Discover),
        ("Directory", Frame::Directory(members)),
        (
            "Bind",
            Frame::Bind {
                rank: 1,
                layout,
                routes: vec![HeadRoute { src: 3, dst: 0, heads: 4..5 }],
            },
        ),
        ("Propose", Frame::Propose { backend: "tcp".into(), terms: terms.clone() }),
        ("Accept", Frame::Accept(terms)),
        ("Reject", Frame::Reject(no())),
        ("Commit", Frame::Commit { why: "no".into() }),
        ("Ask", Frame::ToCtx(ToCtx::Ask(ask))),
        ("Read", Frame::ToCtx(ToCtx::Read { id, attempt, digest: 42 })),
        ("Withdraw", Frame::ToCtx(ToCtx::Withdraw { id, attempt, reason: no() })),
        ("Decline", Frame::ToCtx(ToCtx::Decline(decline))),
        ("Confirm", Frame::ToCtx(ToCtx::Confirm { id, attempt })),
        ("Hold", Frame::ToCtx(ToCtx::Hold { id, attempt, epoch })),
        ("Release", Frame::ToCtx(ToCtx::Release { id, attempt })),
        ("Offer", Frame::ToGen(ToGen::Offer(offer))),
        ("Offer, later", Frame::ToGen(ToGen::Offer(later))),
        ("Sealed", Frame::ToGen(ToGen::Sealed { attempt, seal })),
        ("Revoke", Frame::ToGen(ToGen::Revoke { attempt, reason: no() })),
        ("Chunk", Frame::Chunk { label: Label { attempt, index: 1 }, bytes: 4096 }),
        ("Gather", Frame::Gather(vec![vec![0xEE], Vec::new()])),
        ("Model", Frame::Model("m@2".into())),
        ("Vacate", Frame::Vacate),
        ("InUse", Frame::InUse),
        ("Unused", Frame::Unused),
        ("Deadline", Frame::Deadline { attempt, millis: 2000 }),
        ("Prove", Frame::Prove),
        ("SlicedChunk", Frame::SlicedChunk { label: Label { attempt, index: 1 }, bytes: 1 << 20 }),
        ("Join", Frame::Join { token: 42, index: 3 }),
        ("Joined", Frame::Joined(true)),
    ]
}

/// Whether a choice has an alternative that begins with these bytes.
fn begins<T: DeserializeOwned>(bytes: &[u8]) -> bool {
    let decoded = postcard::from_bytes::<T>(bytes);
    matches!(decoded, Ok(_) | Err(postcard::Error::DeserializeUnexpectedEnd))
}

#[test]
fn every_frame_has_the_bytes_of_its_example() {
    let mut kinds = BTreeSet::new();
    for (name, frame) in frames() {
        let (body, mut stream) = (example(name), Vec::new());
        append_frame(&frame, &mut stream).unwrap();
        assert_eq!(stream, [&[body.len() as u8, 0, 0, 0], &body[..]].concat(), "{name}");
        let nested = matches!(frame, Frame::ToCtx(_) | Frame::ToGen(_));
        kinds.extend([body[..1].to_vec(), body[..1 + usize::from(nested)].to_vec()]);
        assert_eq!(split_frame(&stream, 1024), Ok(Some((frame, stream.len()))), "{name}");
    }
    for kind in (0..128).flat_map(|number| [vec![number], vec![14, number], vec![15, number]]) {
        assert_eq!(begins::<Frame>(&kind), kinds.contains(&kind), "an example of frame {kind:?}");
    }
}

/// The examples that release 0.1 published. A frame with none of its own is as in version 2.
#[test]
fn every_frame_of_version_1_has_the_bytes_of_its_example() {
    let changed = ["Directory", "Bind", "Ask", "Decline", "Offer", "Sealed"];
    let lacking = ["Confirm", "Hold", "Release", "Offer, later", "Model"];
    let lacking = [&lacking[..], &["Vacate", "InUse", "Unused", "Deadline", "Prove"]].concat();
    let lacking = [&lacking[..], &["SlicedChunk", "Join", "Joined"]].concat();
    let framed = |body: Vec<u8>| [vec![body.len() as u8, 0, 0, 0], body].concat();
    for (name, mut frame) in frames() {
        let mut stream = Vec::new();
        let appended = append_frame_in(1, &frame, &mut stream).map_err(|it| it.cause());
        if lacking.contains(&name) {
            assert_eq!((appended, stream.len()), (Err(Cause::Incompatible), 0), "{name}");
            let heard = split_frame_in(1, &framed(example(name)), 1024);
            assert_eq!(heard.map_err(|it| it.cause()), Err(Cause::Protocol), "{name}");
            continue;
        }
        let suffix = if changed.contains(&name) { ", version 1" } else { "" };
        assert_eq!(stream, framed(example(&format!("{name}{suffix}"))), "{name}");
        match &mut frame {
            Frame::ToCtx(ToCtx::Ask(ask)) => {
                (ask.receive, ask.prefix, ask.version_1) = (ask.id.into(), false, true);
            }
            Frame::ToCtx(ToCtx::Decline(it)) => (it.receive, it.rank) = (it.id.into(), None),
            Frame::ToGen(ToGen::Sealed { seal, .. }) => (seal.send, seal.confirm) = (0, false),
            _ => {}
        }
        assert_eq!(split_frame_in(1, &stream, 1024), Ok(Some((frame, stream.len()))), "{name}");
    }
}

#[test]
fn version_1_sends_overloaded_as_busy_and_reads_its_code_as_unknown() {
    let mut kinds = Vec::new();
    for (name, mut frame) in frames() {
        let Some(reason) = frame.reason_mut() else { continue };
        *reason = Error::new(Cause::Overloaded, "no");
        let mut stream = Vec::new();
        append_frame_in(1, &frame, &mut stream).unwrap();
        let code = stream.len() - b"\x02no".len() - 1;
        assert_eq!(stream[code], Cause::Busy as u8, "{name}");

        stream[code] = Cause::Overloaded as u8;
        let (mut heard, _) = split_frame_in(1, &stream, 1024).unwrap().unwrap();
        assert_eq!(heard.reason_mut(), Some(&mut Error::new(Cause::Unknown, "no")), "{name}");
        kinds.push(name);
    }
    assert_eq!(kinds, ["Bye", "Reject", "Withdraw", "Decline", "Revoke"]);
}

#[test]
fn a_round_s_entries_have_the_bytes_of_their_examples() {
    let no = || Error::new(Cause::Cancelled, "no");
    let vote = |side, id, stance, echo, patience| Vote { side, id, stance, echo, patience };
    let source = Some(SendName { instance: 205, id: 7, attempt: 4 });
    let done =
        vote(Side::Gen, 7, Stance::Done(Content { tokens: 10, source }), false, Patience::Waiting);
    let draining = vote(Side::Ctx, 8, Stance::Draining(no()), true, Patience::Spent);
    let failed = vote(Side::Gen, 7, Stance::Failed(no()), false, Patience::Overdue);
    let poll = Intent::Poll { side: Side::Gen, remaining: 2, expired: false };
    let interests = vec![(7, Interest::Asked), (8, Interest::Withdrawn)];
    for (name, intent, eager, ballot) in [
        ("Entry, voting", Intent::Vote, false, Vec::new()),
        ("Entry, polling", poll, true, vec![done, draining]),
        ("Entry, preparing", Intent::Prepare { interests, expired: true }, false, vec![failed]),
    ] {
        let entry = Entry { at_rest: ballot.is_empty(), intent, eager, ballot };
        assert_eq!(encode(&entry), Ok(example(name)), "{name}");
        assert_eq!(decode(&example(name)), Ok(entry), "{name}");
    }
}

#[test]
fn every_code_is_in_the_specification() {
    let words = SPECIFICATION.replace('\n', " ");
    let mut codes: Vec<_> = Cause::ALL.iter().map(|&it| (it as u8, it.to_string())).collect();
    for code in 0..128 {
        codes.extend(decode::<Element>(&[code]).map(|element| (code, element.to_string())));
        let role = postcard::from_bytes::<Role>(&[code, 0]);
        codes.extend(role.map(|role| (code, role.to_string().replace('0', ""))));
    }
    assert_eq!(codes.len(), 23 + 22 + 8);
    for (code, name) in codes {
        assert!(words.contains(&format!(" {code} `{name}`")), "{code} {name}");
    }
    assert_eq!(decode(&[1, 200, 1, b'\n']), Ok(Frame::Bye(Error::new(Cause::Unknown, "?"))));
}

#[test]
fn frames_are_bounded_and_exact() {
    let cause = |stream: &[u8]| split_frame(stream, 1024).map(drop).map_err(|it| it.cause());
    assert_eq!(split_frame(&[0, 4, 0, 0], 1024), Ok(None));
    for stream in [&[1, 4, 0, 0][..], &[0; 4], &[2, 0, 0, 0, 5, 0], &[2, 0, 0, 0, 14, 1]] {
        assert_eq!(cause(stream), Err(Cause::Protocol), "{stream:?}");
    }
}

#[test]
fn the_greeting_follows_the_specification() {
    let key = [7; 16];
    let mut listener = Greeting::listen(Purpose::Link, Some(&Secret::new(key).unwrap()));
    let answer = |listener: &Greeting, frame| listener.clone().hear(frame).map_err(|it| it.cause());
    let mut future = example("Hello");
    future[5..7].fill(3);
    assert_eq!(answer(&listener, decode(&future).unwrap()), Err(Cause::Incompatible));
    let challenge = listener.hear(decode(&example("Hello")).unwrap()).unwrap().unwrap();
    assert!(matches!(challenge, Frame::Challenge { version: 1, .. }));
    let proof = |key: &[u8], role: &str| {
        let text = [example("Hello"), encode(&challenge).unwrap(), role.into()].concat();
        let mac = Hmac::<Sha256>::new_from_slice(key).unwrap().chain_update(text);
        Frame::Proof(mac.finalize().into_bytes().into())
    };
    assert_eq!(answer(&listener, Frame::Discover), Err(Cause::Protocol));
    assert_eq!(answer(&listener, proof(&[], "dialler")), Err(Cause::Unauthenticated));
    assert_eq!(answer(&listener, proof(&key, "listener")), Err(Cause::Unauthenticated));
    assert_eq!(answer(&listener, proof(&key, "dialler")), Ok(Some(proof(&key, "listener"))));
}

#[test]
fn chunks_and_digests_follow_the_specification() {
    let paged = |tokens| {
        let geometry = Geometry::attention(1, 1, 6, Element::Bf16);
        Arc::new(geometry.layout(Shard::WHOLE, Paging::new(1, tokens)).unwrap())
    };
    let (from, to) = (paged(4), paged(3));
    let pool = vec![1u8; from.region_sizes()[0] as usize];
    let routes = route(&to, 0, 1, &[&from]).unwrap().remove(0);
    let pairing = Pairing::new((from, &[pool.as_ptr() as u64]), (to, &[]), &routes).unwrap();
    let want = Want { tokens: 7, ranges: vec![std::iter::once(0..7).collect()] };
    let mut plan = Plan::new(pairing.into(), want.into(), 7, None, None).unwrap();
    let (mut tiles, mut chunks, mut digest) =
        (plan.advance([&Part::ALL]).unwrap(), Vec::new(), 0u64);
    while let Some(tile) = tiles.cut(60) {
        let starts: Vec<_> = tile.spans().iter().map(|span| span.position).collect();
        chunks.push((tile.copies()[0].number, starts, tile.bytes()));
        // SAFETY: a plan without tables reads block 0, which the pool has.
        digest = digest.wrapping_add(unsafe { host::checksum(&tile, End::Src) });
    }
    let head_route = |head_route| [(head_route, vec![0, 3], 48), (head_route, vec![4, 6], 36)];
    assert_eq!(chunks, [head_route(0), head_route(1)].concat());
    assert!(SPECIFICATION.contains(&format!("the digest is `{digest:#018x}`")), "{digest:#018x}");
}
