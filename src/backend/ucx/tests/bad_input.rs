//! Peers that break the rules, and callers that do.

use std::time::Duration;

use super::rig::*;
use crate::backend::ucx::connect_info::{Gpu, Traits, UcxConnectInfo};
use crate::backend::ucx::inbox::{CHUNK_MESSAGE, MAX_HELD, header};
use crate::backend::ucx::request::Request;
use crate::backend::ucx::sys::*;
use crate::backend::{Carrier, Pieces};
use crate::{Cause, Side};

on_each_transport!(
    drops_malformed_and_foreign_headers,
    drops_a_third_partys_chunks,
    breaks_on_an_eager_chunk,
    breaks_on_a_repeated_label,
    breaks_on_too_many_chunks,
    refuses_jobs_that_do_not_fit,
    survives_connect_info_that_leads_nowhere,
);

/// Sends any message from the first end, and waits for UCX to finish with it.
fn send_raw(rig: &mut UcxRig, ends: &mut [RigEnd], header: &[u8], flags: u32) {
    let (ucp, token) = (rig.ucx.context.ucp, ends[0].carrier.mailbox.token);
    let to = ends[0].carrier.worker.with(|engine| engine.endpoint(token)).flatten().unwrap();
    ends[0].carrier.worker.give_back();
    let params =
        RequestParams { op_attr_mask: UCP_OP_ATTR_FIELD_FLAGS, flags, ..Default::default() };
    let (head, length, body) = (header.as_ptr().cast(), header.len(), c"body".as_ptr().cast());
    // SAFETY: the endpoint is live, and this waits until UCX is done with the header.
    let sent = unsafe { (ucp.ucp_am_send_nbx)(to, CHUNK_MESSAGE, head, length, body, 4, &params) };
    let request = std::cell::RefCell::new(Request::new(sent));
    // SAFETY: the first end is not polled, so its worker stays.
    rig.until(&mut ends[1..], |_| unsafe { request.borrow_mut().status(ucp) }.is_some());
}

fn drops_malformed_and_foreign_headers(transport: UcxTransport) {
    let mut rig = UcxRig::new(transport);
    let mut ends = rig.link();
    let token = ends[0].carrier.mailbox.token;
    let good = header(token, label(5)).concat();
    let (long, foreign) = ([&good[..], &[0]].concat(), header(!token, label(5)).concat());
    for bad in [&[], &good[..8], &good[..23], &long, &good.repeat(2), &foreign] {
        send_raw(&mut rig, &mut ends, bad, 0);
        send_raw(&mut rig, &mut ends, bad, UCP_AM_SEND_FLAG_RNDV);
    }
    rig.assert_works(&mut ends, 0);
    assert_eq!((ends[1].arrived().len(), ends[1].broken()), (1, None));
}

fn drops_a_third_partys_chunks(transport: UcxTransport) {
    let mut from = pattern(1000);
    let mut rig = UcxRig::new(transport);
    let receiver = rig.half(Side::Gen);
    let [sender, third] =
        [(); 2].map(|()| RigEnd::join(rig.half(Side::Ctx), &receiver.connect_info().unwrap()));
    let receiver = RigEnd::join(receiver, &sender.connect_info);
    let mut ends = [sender, receiver, third];
    ends[2].send(5, runs(&mut from, 1000));
    rig.until(&mut ends, |ends| ends[2].ended(5).is_some());
    rig.assert_works(&mut ends, 0);
    assert_eq!(ends[1].arrived().len(), 1);
}

fn breaks_on_an_eager_chunk(transport: UcxTransport) {
    let mut rig = UcxRig::new(transport);
    let mut ends = rig.link();
    let good = header(ends[0].carrier.mailbox.token, label(0)).concat();
    send_raw(&mut rig, &mut ends, &good, 0);
    rig.until(&mut ends, |ends| ends[1].broken().is_some());
    assert_eq!((ends[1].arrived().len(), ends[1].broken()), (0, Some(Cause::Protocol)));
}

fn breaks_on_a_repeated_label(transport: UcxTransport) {
    let mut from = pattern(10);
    let mut rig = UcxRig::new(transport);
    let mut ends = rig.link();
    ends[0].send(0, runs(&mut from, 10));
    ends[0].send(0, runs(&mut from, 10));
    rig.until(&mut ends, |ends| ends[1].broken().is_some());
    assert_eq!((ends[1].arrived().len(), ends[1].broken()), (1, Some(Cause::Protocol)));
}

fn breaks_on_too_many_chunks(transport: UcxTransport) {
    let (mut from, mut into) = (pattern(10), vec![UNTOUCHED; 10]);
    let mut rig = UcxRig::new(transport);
    let mut ends = rig.link();
    (0..MAX_HELD as u64).for_each(|job| ends[0].send(job, runs(&mut from, 10)));
    rig.until(&mut ends, |ends| ends[1].arrived().len() == MAX_HELD);
    assert_eq!(ends[1].broken(), None);
    ends[0].send(99, runs(&mut from, 10));
    rig.until(&mut ends, |ends| ends[1].broken() == Some(Cause::Protocol));

    ends[1].carrier.discard(label(1));
    ends[1].accept(0, runs(&mut into, 10));
    rig.until(&mut ends, |ends| ends[1].ended(0) == Some(Err(Cause::Protocol)));
    assert_eq!(into, [UNTOUCHED; 10]);
}

fn refuses_jobs_that_do_not_fit(transport: UcxTransport) {
    let (mut from, mut into) = (pattern(100), vec![UNTOUCHED; 101]);
    let mut rig = UcxRig::new(transport);
    let mut ends = rig.link();
    ends[0].send(0, runs(&mut from, 100));
    ends[0].send(1, runs(&mut from, 100));
    ends[0].send(2, runs(&mut [], 1));
    ends[0].send(3, Pieces { on_device: true, ..runs(&mut from, 50) });
    rig.until(&mut ends, |ends| ends[1].arrived().len() == 2);
    ends[1].accept(0, runs(&mut into[..99], 99));
    ends[1].accept(1, runs(&mut into, 101));
    ends[1].accept(2, runs(&mut into, 101));
    rig.until(&mut ends, |ends| (0..4).all(|job| ends[0].ended(job).is_some()));

    let [misfit, invalid] = [Cause::Protocol, Cause::InvalidInput].map(|cause| Some(Err(cause)));
    assert_eq!([2, 3].map(|job| ends[0].ended(job)), [invalid; 2]);
    assert_eq!([0, 1, 2].map(|job| ends[1].ended(job)), [misfit, misfit, invalid]);
    assert_eq!(into, [UNTOUCHED; 101]);
    rig.assert_works(&mut ends, 4);
}

fn survives_connect_info_that_leads_nowhere(transport: UcxTransport) {
    let mut from = pattern(10);
    let mut rig = UcxRig::new(transport);
    let half = rig.half(Side::Gen);
    let own = half.connect_info().unwrap();
    assert_eq!(half.join(&own).err().unwrap().cause(), Cause::Protocol);

    // The connect info's link is gone by now, which UCX may notice at once or later.
    match rig.half(Side::Ctx).join(&own) {
        Err(why) => assert_eq!(why.cause(), Cause::Unreachable),
        Ok(joined) => {
            let mut ends = [RigEnd::new(joined)];
            ends[0].send(0, runs(&mut from, 10));
            rig.linger(&mut ends, Duration::from_millis(100));
            ends[0].carrier.sever();
            rig.until(&mut ends, |ends| ends[0].ended(0).is_some() && ends[0].broken().is_some());
        }
    }
    let mut ends = rig.link();
    rig.assert_works(&mut ends, 0);
}

#[test]
fn damaged_connect_info_is_refused() {
    for traits in [None, Some(Traits { gpu: Some(Gpu::default()), ..Traits::default() })] {
        let decode = |bytes: &[u8]| UcxConnectInfo::decode(bytes, traits.is_some());
        let whole = UcxConnectInfo { token: 9, traits: traits.clone(), address: pattern(40) };
        let good = whole.encode().unwrap();
        assert_eq!(decode(&good).as_ref(), Ok(&whole));

        let refused = |bytes: &[u8]| decode(bytes).is_err_and(|e| e.cause() == Cause::Protocol);
        assert!(refused(&UcxConnectInfo { address: Vec::new(), ..whole }.encode().unwrap()));
        for at in 0..good.len() {
            let mut flipped = good.clone();
            flipped[at] ^= 1;
            assert!(refused(&flipped) && refused(&good[..at]));
        }
    }
}

#[test]
fn chunks_stay_on_a_gpu_only_if_gen_can_fetch_them() {
    let end = |gpu: Option<(u8, &[u8], bool)>, verbs| {
        let gpu = gpu.map(|(id, readable, direct)| {
            let readable = readable.iter().map(|&id| [id; 16]).collect();
            Gpu { id: [id; 16], process: fastrand::u64(..), readable, ipc: true, direct }
        });
        Traits { gpu, verbs, ..Traits::default() }
    };
    let own = end(Some((1, &[1], false)), false);
    for (case, ctx, decode, expected) in [
        ("one process", own.clone(), own, [false; 2]),
        (
            "one GPU",
            end(Some((1, &[1], false)), false),
            end(Some((1, &[1], false)), false),
            [true; 2],
        ),
        ("a host pool", end(Some((1, &[1], false)), false), end(None, false), [false; 2]),
        (
            "only ctx sees both",
            end(Some((1, &[1, 2], false)), true),
            end(Some((2, &[2], false)), true),
            [false; 2],
        ),
        (
            "GPUDirect on ctx",
            end(Some((1, &[1], true)), true),
            end(Some((2, &[2], false)), true),
            [true, false],
        ),
        ("no adapter on gen", end(Some((1, &[1], true)), true), end(None, false), [false; 2]),
    ] {
        let staged =
            [ctx.stages_on_device(Side::Ctx, &decode), decode.stages_on_device(Side::Gen, &ctx)];
        assert_eq!(staged, expected, "{case}");
    }
}
