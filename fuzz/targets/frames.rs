//! Any bytes, as a stream in each wire version, as a teammate's entry in a round and as a ticket.
#![no_main]

use kvferry::internals::proto::Entry;
use kvferry::internals::wire::{self, Frame, Greeting, Purpose};
use kvferry::limits::{MAX_FRAME_BYTES, MAX_GREETING_BYTES};
use kvferry::{Cause, Error, Layout, Secret, Ticket};
use kvferry_fuzz::carry;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    (1..=wire::VERSION).for_each(|version| greet(&split(version, bytes)));
    match wire::decode::<Entry>(bytes) {
        Ok(entry) => assert_eq!(wire::decode(&wire::encode(&entry).unwrap()), Ok(entry)),
        Err(error) => assert_eq!(error.cause(), Cause::Protocol),
    }
    match String::from_utf8_lossy(bytes).parse::<Ticket>() {
        Ok(ticket) => assert_eq!(ticket.to_string().parse(), Ok(ticket)),
        Err(error) => assert_printable(&error),
    }
});

fn split(version: u16, mut stream: &[u8]) -> Vec<Frame> {
    let mut frames = Vec::new();
    loop {
        let announced = stream.first_chunk().map(|&it| u32::from_le_bytes(it) as usize);
        if announced > Some(MAX_GREETING_BYTES) {
            assert!(wire::split_frame_in(version, stream, MAX_GREETING_BYTES).is_err());
        }
        match wire::split_frame_in(version, stream, MAX_FRAME_BYTES) {
            Ok(Some((frame, used))) => {
                assert_eq!(Some(used - wire::LENGTH_BYTES), announced);
                assert_eq!(carry(version, &frame).as_ref(), Ok(&frame));
                inspect(&frame);
                frames.push(frame);
                stream = &stream[used..];
            }
            Ok(None) => {
                let short = |it| it <= MAX_FRAME_BYTES && stream.len() < wire::LENGTH_BYTES + it;
                assert!(announced.is_none_or(short), "it waits for bytes that have come");
                return frames;
            }
            Err(error) => {
                assert_eq!(error.cause(), Cause::Protocol);
                assert_printable(&error);
                return frames;
            }
        }
    }
}

fn inspect(frame: &Frame) {
    if let Some(reason) = frame.clone().reason_mut() {
        assert_printable(reason);
    }
    match frame {
        Frame::Bind { layout, .. } => assert_checked(layout),
        Frame::Directory(members) => members.iter().for_each(|it| assert_checked(&it.layout)),
        _ => {}
    }
}

fn assert_printable(error: &Error) {
    let text = error.detail();
    assert!(text.len() < 1024 && text.bytes().all(|it| (b' '..=b'~').contains(&it)), "{text:?}");
}

/// Decoding is no way around the constructor.
fn assert_checked(layout: &Layout) {
    let rebuilt = Layout::new(layout.groups().to_vec(), layout.buffers().to_vec());
    assert_eq!(rebuilt.as_ref(), Ok(layout));
    assert!(layout.region_sizes().iter().all(|&size| size < 1 << 48));
}

/// Frames made without the secret never finish a greeting, at either end.
fn greet(frames: &[Frame]) {
    if !matches!(frames.first(), Some(Frame::Hello { .. } | Frame::Challenge { .. })) {
        return;
    }
    let secret = Secret::new([7; 16]).unwrap();
    let listener = Greeting::listen(Purpose::Link, Some(&secret));
    for mut greeting in [listener, Greeting::dial(Purpose::Link, Some(&secret)).unwrap().0] {
        if let Some(error) = frames.iter().find_map(|it| greeting.hear(it.clone()).err()) {
            assert_printable(&error);
        }
        assert!(!greeting.is_complete());
    }
}
