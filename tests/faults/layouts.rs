//! Pairs of layouts that other systems have cut wrongly, or accepted when they should not have.

use crate::rig::*;

on_tcp_and_shm!(
    token_major_pools_are_cut_by_their_strides,
    replicated_heads_each_have_one_source,
    each_section_of_recurrent_state_is_sharded_apart,
    tp_sizes_need_not_divide,
    block_sizes_need_not_match,
    head_counts_may_vary_by_layer,
    a_mismatch_fails_both_sides_by_name_and_moves_nothing,
    a_gen_stage_that_ctx_cannot_serve_fails_its_team,
    a_block_that_ctx_lacks_is_a_gap,
);

fn model(heads: u32) -> Geometry {
    Geometry::attention(2, heads, 16, Element::Bf16)
}

fn moves(ctx: Spec, decode: Spec) -> Vec<Vec<Shipment>> {
    transfer(&ctx.start(), &decode.start(), 1, FEW)
}

fn token_major_pools_are_cut_by_their_strides(backend: Backend) {
    let spec = small(backend).paging(Paging::new(64, 8).with_order(Order::Nhd));
    moves(spec.clone(), spec.clone().shape(2, 1));
    moves(spec.shape(4, 1), small(backend).shape(2, 1));
}

fn replicated_heads_each_have_one_source(backend: Backend) {
    let shipments = moves(small(backend).shape(8, 1), small(backend));
    let bytes: u64 = shipments[0].iter().map(|shipment| shipment.bytes).sum();
    assert_eq!(bytes, 2 * 2 * 4 * 32 * u64::from(FEW));
}

fn each_section_of_recurrent_state_is_sharded_apart(backend: Backend) {
    let section = |(index, heads)| {
        Tensor::new(2, Role::State(index), Element::F32, heads, 3)
            .with_lifetime(Lifetime::Recurrent)
    };
    let spec = spec(&model(2).with((0..).zip([4, 4, 8]).map(section)), backend);
    let wide = spec.clone().shape(4, 1);
    let heads: Vec<_> = wide.layouts().iter().map(|it| it.buffers()[0].heads.start).collect();
    assert_eq!(heads, [0, 0, 1, 1]);
    moves(spec, wide);
}

fn tp_sizes_need_not_divide(backend: Backend) {
    let spec = spec(&model(12), backend);
    moves(spec.clone().shape(2, 1), spec.clone().shape(3, 1));
    moves(spec.clone().shape(4, 1), spec.shape(6, 1));
}

fn block_sizes_need_not_match(backend: Backend) {
    moves(small(backend).paging(Paging::new(64, 7)), small(backend).paging(Paging::new(8, 16)));
}

fn head_counts_may_vary_by_layer(backend: Backend) {
    let narrow = [Role::Key, Role::Value].map(|role| Tensor::new(1, role, Element::Bf16, 2, 32));
    let spec = spec(&model(8).with(narrow), backend);
    moves(spec.clone().shape(2, 1), spec.shape(4, 1));
}

fn a_mismatch_fails_both_sides_by_name_and_moves_nothing(backend: Backend) {
    let ctx = small(backend).start();
    let indexer = Tensor::new(0, Role::Indexer, Element::Bf16, 1, 16);
    let other = if backend == Backend::Tcp { Backend::Shm } else { Backend::Tcp };
    let cases = [
        (spec(&Geometry::attention(2, 4, 16, Element::U8), backend), FEW, "element type"),
        (spec(&Geometry::attention(2, 4, 16, Element::F16), backend), FEW, "element type"),
        (spec(&Geometry::attention(2, 4, 32, Element::Bf16), backend), FEW, "head_dim"),
        (spec(&model(2), backend), FEW, "total_heads"),
        (spec(&Geometry::attention(3, 4, 16, Element::Bf16), backend), FEW, "layer 2 key"),
        (spec(&model(4).with([indexer]), backend), FEW, "layer 0 indexer"),
        (small(backend), FEW + 1, "tokens"),
        (small(other), FEW, "backends"),
    ];
    for (id, (spec, tokens, field)) in (0..).zip(cases) {
        let (decode, send) = (spec.start(), ctx[0].send(id, FEW));
        let failed = decode[0].receive(send.ticket(), tokens).wait().unwrap_err();
        assert_error(&failed.into(), Cause::Incompatible, field);
        assert_error(&send_error(send), Cause::Incompatible, field);
        decode.check();
    }
    transfer(&ctx, &small(backend).start(), 99, FEW);
}

fn a_gen_stage_that_ctx_cannot_serve_fails_its_team(backend: Backend) {
    let ctx = small(backend).start();
    let decode = spec(&Geometry::attention(4, 4, 16, Element::Bf16), backend).shape(1, 2).start();
    let sends = ctx.send(1, FEW);
    let served = decode[0].receive(sends[0].ticket(), FEW);
    await_status(&decode[0], "the team's vote");
    let receives = vec![served, decode[1].receive(sends[0].ticket(), FEW)];
    assert_eq!(receive_causes(&decode, receives), [Cause::Incompatible; 2]);
    assert_eq!(send_causes(&ctx, sends), [Cause::Incompatible]);
}

fn a_block_that_ctx_lacks_is_a_gap(backend: Backend) {
    let (ctx, decode) = (small(backend).start(), small(backend).start());
    let send = ctx[0].respond_and_send_async(SendRequest::new(1, ctx[0].lease(8, FEW))).unwrap();
    let error = receive_error(&decode[0], decode[0].receive(send.ticket(), FEW));
    assert_error(&error, Cause::Gap, "tokens 0..8");
    assert_eq!(send_error(send).cause(), Cause::Gap);
    transfer(&ctx, &decode, 2, FEW);
}
