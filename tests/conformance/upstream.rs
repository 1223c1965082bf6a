//! The topologies and lengths of TensorRT-LLM's own in-process transceiver tests.

use kvferry::{
    Aux, Backend, Element, Geometry, Lifetime, Paging, ReceiveRequest, Role, SendRequest, Tensor,
};

use crate::cases::growth::allocated;
use crate::cases::{open_stream, produce};
use crate::models::with_lifetimes;
use crate::support::{PATIENCE, Spec, Team, complete, transfer};

fn attention(layers: u32) -> Geometry {
    Geometry::attention(layers, 4, 128, Element::F32)
}

fn mla(layers: u32) -> Geometry {
    Geometry::mla(layers, 128, Element::F32)
}

fn windows(model: &Geometry, lengths: &[u32]) -> Geometry {
    let window = |&tokens| Lifetime::Window { tokens, sinks: 0 };
    with_lifetimes(model, &lengths.iter().map(window).collect::<Vec<_>>())
}

/// The teams of `TPxPP`: one, or with a `d` after it, one for each DP group.
fn instance(spec: &Spec, shape: &str) -> Vec<Team> {
    let (tp, pp) = shape.trim_end_matches('d').split_once('x').unwrap();
    let (tp, pp) = (tp.parse().unwrap(), pp.parse().unwrap());
    let (groups, tp) = if shape.ends_with('d') { (tp, 1) } else { (1, tp) };
    (0..groups).map(|_| spec.clone().shape(tp, pp).start()).collect()
}

/// Starts each `CTX>GEN`, or `BOTH`, and runs a request of each length, dealt over the DP groups.
/// The topologies take turns over the two back ends.
fn each(model: &Geometry, topologies: &str, lengths: &[u32], run: impl Fn(&Team, &Team, u64, u32)) {
    let backends = [Backend::Shm, Backend::Tcp].into_iter().cycle();
    for (topology, backend) in topologies.split_whitespace().zip(backends) {
        println!("{topology} over {backend}");
        let spec = Spec::new(model).paging(Paging::new(24, 8)).over(backend);
        let (ctx, decode) = topology.split_once('>').unwrap_or((topology, topology));
        let (ctx, decode) = (instance(&spec, ctx), instance(&spec, decode));
        for (index, &tokens) in lengths.iter().enumerate() {
            run(&ctx[index % ctx.len()], &decode[index % decode.len()], index as u64, tokens);
        }
    }
}

fn ctx_first(ctx: &Team, decode: &Team, id: u64, tokens: u32) {
    transfer(ctx, decode, id, tokens);
}

/// The third request is received first, and carries aux data.
fn both_orders(ctx: &Team, decode: &Team, id: u64, tokens: u32) {
    if id < 2 {
        return ctx_first(ctx, decode, id, tokens);
    }
    let mut aux = Aux::default();
    (aux.first_tokens, aux.draft_tokens) = (vec![8], vec![9, 10, 11, 12]);
    let receives = decode.receive(&ctx[0].ticket(id), tokens);
    let sends = ctx.each(|rank| {
        let request = SendRequest::new(id, rank.prefill(id, tokens)).with_aux(aux.clone());
        rank.respond_and_send_async(request).unwrap()
    });
    assert!(decode.received(receives).iter().all(|received| *received.aux() == aux));
    ctx.sent(sends);
    decode.check();
}

#[test]
fn worker_topologies() {
    let topologies =
        "1x1 1x1>1x2 1x2>1x1 1x2 1x2>2x1 2x1>1x2 4x1>2x2 1x4>2x2 2x1d 2x1d>1x2 1x4>2x2d";
    each(&attention(4), topologies, &[16, 16, 32], both_orders);
    each(&mla(4), "2x1>2x1d 2x1d>2x1", &[16, 16, 32], both_orders);
}

#[test]
fn worker_windows() {
    each(&windows(&attention(4), &[1024]), "1x1", &[16, 32, 64], both_orders);
    let topologies = "1x1 1x2>1x1 1x1>1x2 1x2>2x1";
    each(&windows(&attention(4), &[1024, 24]), topologies, &[16, 32, 64], both_orders);
}

#[test]
fn cached_prefixes_and_chunks() {
    let chunkings = [&[0, 32][..], &[0, 8, 16, 24, 32], &[0, 16, 32], &[0, 5, 19, 20, 32]];
    for cached in [0, 16] {
        each(&attention(4), "1x1 2x1", &[32; 4], |ctx, decode, id, tokens| {
            let receives = decode.each(|rank| {
                let request = ReceiveRequest::new(ctx[0].ticket(id), rank.lease(cached, tokens));
                rank.request_and_receive_async(request).unwrap()
            });
            let sends = ctx.each(|rank| {
                let mut stream = open_stream(rank, id, tokens);
                for chunk in chunkings[id as usize].windows(2) {
                    produce(rank, &mut stream, 0..4, chunk[0]..chunk[1], tokens);
                    stream.mark_ready(0..4, chunk[1], None);
                }
                stream.finish(None, None)
            });
            complete(ctx, decode, sends, receives);
        });
    }
}

/// Streams a prompt of eight blocks that prefill allocates chunk by chunk. The first of `ends` is
/// the prefix that ctx reuses, whose blocks it has from the start.
fn pipelined(ctx: &Team, decode: &Team, id: u64, cached: u32, ends: &[u32]) {
    let tokens = 64;
    let receives = decode.each(|rank| {
        let request = ReceiveRequest::new(ctx[0].ticket(id), rank.lease(cached, tokens));
        rank.request_and_receive_async(request).unwrap()
    });
    let sends = ctx.each(|rank| {
        // With its askers in, each chunk is offered by itself.
        assert_eq!(rank.prepare_context_requests(&[id], PATIENCE).unwrap().asked, [id]);
        let whole = rank.prefill(id, tokens);
        let reused = SendRequest::new(id, allocated(rank, &whole, ends[0]));
        let mut stream = rank.respond_and_stream(reused).unwrap();
        for &end in &ends[1..] {
            stream.add_blocks(&allocated(rank, &whole, end)).unwrap();
            stream.mark_ready(0..4, end, None);
        }
        stream.finish(None, None)
    });
    complete(ctx, decode, sends, receives);
}

#[test]
fn pipelined_chunks() {
    let chunkings: [&[u32]; 7] = [
        &[0, 32, 64],
        &[0, 12, 24, 64],    // a chunk ends inside a block
        &[0, 4, 10, 14, 64], // chunks that complete no block
        &[24, 48, 64],       // ctx reuses whole blocks
        &[12, 28, 64],       // and part of one
        &[24, 64],           // reuse, and one chunk
        &[0, 8, 16, 24, 32, 40, 48, 56, 64],
    ];
    // No window, one that the prompt outgrows, and ones that it fills and does not fill.
    for window in [&[][..], &[32], &[64, 72]] {
        let model = if window.is_empty() { attention(4) } else { windows(&attention(4), window) };
        each(&model, "1x1 2x1 2x1>1x2 1x2>2x1", &[64], |ctx, decode, _, _| {
            let cases = chunkings.iter().flat_map(|ends| [(0, ends), (16, ends)]);
            for (id, (cached, ends)) in (0..).zip(cases) {
                pipelined(ctx, decode, id, cached, ends);
            }
        });
    }
}

const LENGTHS: &[u32] = &[30, 60, 80];

fn transceiver_topologies(change: impl Fn(&Geometry) -> Geometry) {
    let topologies = "1x1 2x1 1x2 2x2 4x1 1x4 4x2 2x4 4x4 \
        1x2>1x1 2x1>1x2 4x1>2x2 4x1>1x4 2x2>4x1 1x4>4x1 4x2>2x4 \
        2x1d 4x1d 2x2d 4x2d 2x1d>1x2 4x1d>2x2";
    each(&change(&attention(4)), topologies, LENGTHS, ctx_first);
    let topologies = "1x1 2x1 4x1 2x2 4x2 2x1d>2x1 4x1d 2x1>1x2 4x1d>8x1 4x1>8x1";
    each(&change(&mla(4)), topologies, LENGTHS, ctx_first);
}

#[test]
fn transceiver_topologies_without_windows() {
    transceiver_topologies(Geometry::clone);
}

#[test]
fn transceiver_topologies_with_one_window() {
    transceiver_topologies(|model| windows(model, &[24]));
}

#[test]
fn transceiver_topologies_with_two_windows() {
    transceiver_topologies(|model| windows(model, &[256, 24]));
}

#[test]
fn uneven_pipelines() {
    each(&attention(5), "1x2 2x2 1x3 2x1>1x2 1x2>2x1", LENGTHS, ctx_first);
    each(&mla(5), "1x2 2x2", LENGTHS, ctx_first);
    each(&attention(7), "1x2 2x2 1x3 1x4 4x1>1x4 1x4>4x1 2x2>1x4", LENGTHS, ctx_first);
    each(&mla(7), "1x3", LENGTHS, ctx_first);
}

#[test]
fn boundary_lengths() {
    let lengths = &[1, 7, 8, 9, 23, 24, 25, 32, 33];
    for window in [&[256][..], &[24], &[256, 24]] {
        each(&windows(&attention(4), window), "1x1 2x1 1x2 2x1>1x2", lengths, ctx_first);
        each(&windows(&mla(4), window), "1x1", lengths, ctx_first);
    }
}

#[test]
fn indexers() {
    let indexer = |layer| Tensor::new(layer, Role::Indexer, Element::U8, 1, 132);
    let topologies = "1x1 2x1>1x1 1x1>2x1 1x2>1x1 1x1>1x2 2x2>1x1 2x1>2x1d";
    each(&mla(4).with((0..4).map(indexer)), topologies, LENGTHS, ctx_first);
    each(&mla(4).with((2..4).map(indexer)), "1x2>1x1", LENGTHS, ctx_first);
}

#[test]
fn cancels_before_the_send_after_it_and_twice() {
    use kvferry::{Cause, Side};
    each(&attention(4), "1x1 1x1", &[16], |ctx, decode, id, tokens| {
        assert!(!ctx[0].cancel_request(Side::Ctx, id));
        let receive = decode[0].receive(&ctx[0].ticket(id), tokens);
        receive.cancel();
        receive.cancel();
        crate::failure(receive.wait(), Cause::Cancelled);
        crate::failure(ctx[0].send(id, tokens).wait(), Cause::Cancelled);

        let send = ctx[0].send(id, tokens);
        assert!(ctx[0].cancel_request(Side::Ctx, id));
        assert!(!ctx[0].cancel_request(Side::Ctx, id));
        crate::failure(send.wait(), Cause::Cancelled);
        ctx_first(ctx, decode, id + 1, tokens);
    });
}
