//! Frames of every kind come out of a stream as they went in, wherever it is cut. Version 1 leaves
//! out only what its peers do not use, and refuses the rest.
#![no_main]

use kvferry::internals::proto::{Ask, Decline, Seal, ToCtx, ToGen};
use kvferry::internals::wire::{self, Frame};
use kvferry::limits::MAX_FRAME_BYTES;
use kvferry::{Cause, Error};
use kvferry_fuzz::{Dice, carry};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut dice = Dice::new(bytes);
    let frames: Vec<_> = dice.list(1..=4, Dice::frame).into_iter().flatten().collect();
    let mut stream = Vec::new();
    frames.iter().for_each(|frame| wire::append_frame(frame, &mut stream).unwrap());

    let (mut buffer, mut heard) = (Vec::new(), Vec::new());
    for read in stream.chunks(dice.within(1..=64) as usize) {
        buffer.extend(read);
        while let Some((frame, used)) = wire::split_frame(&buffer, MAX_FRAME_BYTES).unwrap() {
            heard.push(frame);
            buffer.drain(..used);
        }
    }
    assert_eq!((&heard, buffer.len()), (&frames, 0));

    for frame in &frames {
        let mut body = wire::encode(frame).unwrap();
        let cut = dice.within(0..=body.len() as u32 - 1) as usize;
        assert!(wire::decode::<Frame>(&body[..cut]).is_err(), "a part of {frame:?} decodes");
        body.push(dice.any());
        assert!(wire::decode::<Frame>(&body).is_err(), "a byte after {frame:?} is ignored");
        check_version_1(frame);
    }

    let (entry, ticket) = (dice.entry(), dice.ticket());
    assert_eq!(wire::decode(&wire::encode(&entry).unwrap()), Ok(entry));
    assert_eq!(wire::decode(&wire::encode(&ticket).unwrap()), Ok(ticket));
});

fn check_version_1(frame: &Frame) {
    let carried = carry(1, frame).map_err(|error| error.cause());
    let mut frame = frame.clone();
    if let Some(reason) = frame.reason_mut().filter(|it| it.cause() == Cause::Overloaded) {
        *reason = Error::new(Cause::Busy, reason.detail().to_owned());
    }
    let expected = match frame {
        Frame::Model(_)
        | Frame::Prove
        | Frame::Vacate
        | Frame::InUse
        | Frame::Unused
        | Frame::Deadline { .. }
        | Frame::SlicedChunk { .. }
        | Frame::Join { .. }
        | Frame::Joined(_)
        | Frame::ToCtx(ToCtx::Confirm { .. } | ToCtx::Hold { .. } | ToCtx::Release { .. }) => None,
        Frame::ToGen(ToGen::Offer(it)) if !it.updates.is_empty() || it.send_tokens.is_some() => {
            None
        }
        Frame::ToCtx(ToCtx::Ask(ask)) => {
            let ask = Ask { receive: ask.id.into(), prefix: false, version_1: true, ..ask };
            Some(Frame::ToCtx(ToCtx::Ask(ask)))
        }
        Frame::ToCtx(ToCtx::Decline(it)) => {
            Some(Frame::ToCtx(ToCtx::Decline(Decline { receive: it.id.into(), rank: None, ..it })))
        }
        Frame::ToGen(ToGen::Sealed { attempt, seal }) => {
            let seal = Seal { digest: seal.digest, ..Seal::default() };
            Some(Frame::ToGen(ToGen::Sealed { attempt, seal }))
        }
        // A layout loses the new fields that it does not use, so it need not come out equal.
        Frame::Directory(_) | Frame::Bind { .. } => match &carried {
            Ok(plain) => carry(1, plain).ok(),
            Err(_) => None,
        },
        unchanged => Some(unchanged),
    };
    assert_eq!(carried, expected.ok_or(Cause::Incompatible));
}
