//! Frames of every kind come out of a stream as they went in, wherever it is cut.
#![no_main]

use kvferry::internals::wire;
use kvferry::limits::MAX_FRAME_BYTES;
use kvferry_fuzz::Dice;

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
        assert!(wire::decode::<wire::Frame>(&body[..cut]).is_err(), "a part of {frame:?} decodes");
        body.push(dice.any());
        assert!(wire::decode::<wire::Frame>(&body).is_err(), "a byte after {frame:?} is ignored");
    }

    let (ballot, ticket) = (dice.list(0..=3, Dice::vote), dice.ticket());
    assert_eq!(wire::decode(&wire::encode(&ballot).unwrap()), Ok(ballot));
    assert_eq!(wire::decode(&wire::encode(&ticket).unwrap()), Ok(ticket));
});
