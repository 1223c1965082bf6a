//! A peer of wire version 1. The release itself is the peer in `.ci/compat`.

use std::io::Write;
use std::net::TcpStream;

use kvferry::internals::wire::{self, Greeting, Purpose};

use crate::rig::*;

/// Greets as the first release does, and returns the frame that follows the greeting.
fn greet_in_version_1(address: &str) -> (TcpStream, Frame) {
    let mut socket = TcpStream::connect(address).unwrap();
    let greeting = Greeting::listen(Purpose::Link, None).only_version(1);
    let (mut greeting, hello) = greeting.into_dialler().unwrap();
    let mut reply = Some(hello);
    while let Some(frame) = reply {
        socket.write_all(&framed(&frame)).unwrap();
        reply = greeting.hear(read_frame(&mut socket).unwrap()).unwrap();
    }
    let first = read_frame(&mut socket).unwrap();
    (socket, first)
}

#[test]
fn a_version_1_gen_is_not_told_the_model_and_may_not_name_one() {
    let ctx = small(Backend::Tcp).with(|config| config.model = Some("m".into())).start();
    let (mut socket, first) = greet_in_version_1(ctx[0].address());
    assert!(matches!(first, Frame::Welcome(_)), "{first:?}");
    socket.write_all(&framed(&Frame::Model("m".into()))).unwrap();
    assert_error(&Mock::over(socket).hear_bye(), Cause::Protocol, "wire version 1");
    let refused = wire::append_frame_in(1, &Frame::Model("m".into()), &mut Vec::new());
    assert_error(&refused.unwrap_err(), Cause::Incompatible, "wire version 1");
}

#[test]
fn a_layout_that_version_1_cannot_express_is_refused_by_name() {
    let group = Group::new(8, 8).with_whole_blocks();
    let buffer = Buffer::new(0, Role::Key, Element::U8, 1).with_strides(8, 8, 1);
    let pool = pool(Layout::new(vec![group], vec![buffer]).unwrap(), Storage::Host);
    let ctx = Transceiver::new(&pool, small(Backend::Tcp).config).unwrap();
    let mut decode = Mock::over(greet_in_version_1(ctx.address()).0);
    decode.say(Frame::Discover);
    let error = decode.hear_bye();
    assert_error(&error, Cause::Incompatible, "whole_blocks");
    assert_error(&error, Cause::Incompatible, "version 1");
}
