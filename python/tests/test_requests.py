import asyncio
import pickle

import numpy as np
import pytest

import kvferry
from kvferry import Aux, Config, State, _native
from rig import LONG, Rank, eventually, together


def test_a_synchronous_receive_brings_the_cache_and_aux(ctx, gen):
    aux = Aux((7,), (8, 9), b"\0opaque")
    sending = ctx.respond_and_send_async(2**64 - 1, 8, [3, 1], aux=aux)
    received = gen.request_and_receive_sync(sending.ticket, 8, [0, 9])
    shipments = (kvferry.Shipment(0, "tcp", gen.read([0, 9]).nbytes),)
    assert received == kvferry.Received(2**64 - 1, aux, shipments)
    assert sending.wait() == kvferry.Sent(2**64 - 1, shipments)
    assert np.array_equal(gen.read([0, 9]), ctx.read([3, 1]))
    nothing = kvferry.Report({}, {})
    assert gen.check_gen_transfer_status() == ctx.check_context_transfer_status() == nothing
    assert (ctx.held(), gen.held(), gen.metrics()["receives"]["completed"]) == (0, 0, 1)
    assert [link["backend"] for link in gen.status()["links"]] == ["tcp"]


def test_the_default_back_ends_pass_over_shm_for_short_runs_of_an_engines_memory():
    with Rank(1, Config()) as ctx, Rank(None, Config()) as gen:
        sending = ctx.respond_and_send_async(1, 4, [3])
        (shipment,) = gen.request_and_receive_sync(sending.ticket, 4, [5]).shipments
        assert shipment.backend in ("ucx", "tcp") and "shm" in gen.status()["links"][0]["why"]
        assert np.array_equal(gen.read(5), ctx.read(3))


def test_a_cached_prefix_is_left_alone(ctx, gen):
    ctx.respond_and_send_async(1, 8, [3, 4])
    gen.request_and_receive_sync(f"{ctx.address}/1", 8, [None, 0])
    assert np.array_equal(gen.read(0), ctx.read(4)) and not gen.pages[:, :, 1:].any()


def test_an_engine_that_keeps_no_handle_hears_of_each_id_once(ctx, gen):
    tickets = [ctx.respond_and_send_async(id, 8, [0, id + 1]).ticket for id in range(4)]
    gen.request_and_receive_async(tickets[0], 8, [0, 1])
    gen.request_and_receive_async(tickets[1], 4, [2])
    gen.decline(tickets[2])
    assert ctx.cancel_request("ctx", 3) and not ctx.cancel_request("gen", 3)

    receives = gen.check_gen_transfer_status(None)
    sends = ctx.check_context_transfer_status(4, timeout=LONG)
    assert list(receives.completed) == list(sends.completed) == [0]
    assert {id: type(error) for id, error in sends.failed.items()} == {
        1: kvferry.Incompatible,
        2: kvferry.Declined,
        3: kvferry.Cancelled,
    }
    assert (sends.failed[2].origin, sends.failed[3].origin) == ("peer", "local")
    assert list(receives.failed) == [1] and ctx.held() == gen.held() == 0
    assert ctx.check_context_transfer_status(None) == kvferry.Report({}, {})


def test_an_id_and_its_blocks_are_taken_until_they_are_reported(ctx, gen):
    receiving = gen.request_and_receive_async(ctx.ticket(1), 4, [0], timeout=0.01)
    assert receiving.wait_timeout(LONG) is State.TRANS_ERROR
    with pytest.raises(kvferry.DuplicateId):
        gen.request_and_receive_async(ctx.ticket(1), 4, [1])
    with pytest.raises(kvferry.BlockInUse):
        gen.request_and_receive_async(ctx.ticket(2), 4, [0])
    assert list(gen.check_gen_transfer_status().failed) == [1]
    gen.request_and_receive_async(ctx.ticket(1), 4, [0], timeout=0.01)
    with pytest.raises(kvferry.TimedOut):
        receiving.wait()
    assert list(gen.check_gen_transfer_status(None).failed) == [1]


def test_gen_asks_first_and_ctx_hears_of_it(ctx, gen):
    wanted, refused = (gen.request_and_receive_async(ctx.ticket(id), 4, [id]) for id in (1, 2))
    gen.decline(ctx.ticket(3))
    eventually(lambda: ctx.prepare_context_requests([1, 2, 3, 4]) == kvferry.Prepared([1, 2], [3]))
    ctx.respond_and_send_async(1, 4, [6])
    ctx.reject(2)
    wanted.wait()
    assert np.array_equal(gen.read(1), ctx.read(6))
    with pytest.raises(kvferry.Declined):
        refused.wait()


def test_a_stream_moves_only_what_is_marked(ctx, gen):
    streaming = ctx.respond_and_stream(1, 8, [0, 1])
    receiving = gen.request_and_receive_async(streaming.ticket, 8, [0, 1])
    streaming.mark_ready(layers=range(1))
    eventually(lambda: np.array_equal(gen.pages[0, :, :2], ctx.pages[0, :, :2]))
    assert not gen.pages[1].any()
    streaming.mark_ready(tokens=4)
    eventually(lambda: np.array_equal(gen.read(0), ctx.read(0)))
    assert receiving.wait_timeout(0.05) is State.IN_PROGRESS and not gen.pages[1, :, 1].any()
    ctx.pages[1, :, 1] = 77
    sending = streaming.finish(Aux([5]))
    assert receiving.wait().aux.first_tokens == (5,) and sending.wait().id == 1
    assert np.array_equal(gen.read([0, 1]), ctx.read([0, 1]))


def test_a_stream_that_fails_early_is_reported_and_can_still_be_finished(ctx, gen):
    streaming = ctx.respond_and_stream(1, 4, [0])
    gen.decline(streaming.ticket)
    assert list(ctx.check_context_transfer_status(1, timeout=LONG).failed) == [1]
    streaming.mark_ready()
    with pytest.raises(kvferry.Declined):
        streaming.finish().wait()
    assert ctx.held() == 0


def test_a_spent_handle_raises(ctx):
    streaming = ctx.respond_and_stream(1, 4, [0])
    with pytest.raises(TypeError, match="first_tokens"):
        streaming.finish(Aux(["x"]))
    sending = streaming.cancel()
    with pytest.raises(kvferry.Cancelled):
        sending.wait()
    for call in (streaming.mark_ready, streaming.finish, streaming.cancel, sending.wait):
        with pytest.raises(kvferry.UsageError, match="request 1 has already"):
            call()


@pytest.mark.parametrize(
    ("changes", "error", "why"),
    [
        ({"id": -1}, kvferry.InvalidInput, "id: "),
        ({"id": "one"}, TypeError, "id: "),
        ({"tokens": 0}, kvferry.InvalidInput, "0 tokens"),
        ({"blocks": []}, kvferry.InvalidInput, "1 entries, not 0"),
        ({"blocks": [16]}, kvferry.InvalidInput, "no block 16"),
        ({"blocks": [-1]}, kvferry.InvalidInput, "blocks"),
        ({"blocks": [2**64]}, kvferry.InvalidInput, "blocks"),
        ({"blocks": [0.5]}, TypeError, "blocks"),
        ({"blocks": [[0], [1]]}, kvferry.InvalidInput, "2 block tables"),
        ({"timeout": float("nan")}, kvferry.InvalidInput, "timeout"),
        ({"stream": 0}, kvferry.InvalidInput, "host memory"),
        ({"aux": Aux(opaque=bytes(2**20 + 1))}, kvferry.InvalidInput, "aux"),
    ],
)
def test_a_refused_send_names_its_fault_and_holds_nothing(ctx, changes, error, why):
    with pytest.raises(error, match=why):
        ctx.respond_and_send_async(**{"id": 1, "tokens": 4, "blocks": [0], **changes})
    assert ctx.held() == 0 and ctx.check_context_transfer_status() == kvferry.Report({}, {})


@pytest.mark.parametrize(
    "setting",
    [
        {"peer_timeout": -1},
        {"max_peers": -1},
        {"gpu_share": 2},
        {"tcp_sockets": 17},
        {"secret": b"x"},
        {"backends": []},
        {"advertise": "0.0.0.0"},
        {"allowed_peers": ["nonsense"]},
        {"model": ""},
        {"max_hold_time": 0},
        {"max_holds": -1},
    ],
    ids=str,
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(kvferry.InvalidInput, match=next(iter(setting))):
        Rank(config=Config(**setting))


def test_a_secret_must_match_and_never_prints():
    ours, theirs = (Config(backends=["tcp"], secret=key * 16) for key in (b"a", b"b"))
    assert "aaaa" not in repr(ours)
    with Rank(1, ours) as ctx, Rank(None, theirs) as gen, pytest.raises(kvferry.Unauthenticated):
        gen.request_and_receive_sync(ctx.ticket(1), 4, [0])


def test_every_cause_has_a_class_that_survives_pickling(gen):
    classes = [it for it in vars(kvferry).values() if isinstance(it, type)]
    causes = [it.cause for it in classes if issubclass(it, kvferry.Error)]
    assert sorted(causes) == sorted(_native.causes())
    with pytest.raises(ValueError, match="not a ticket") as raised:
        gen.request_and_receive_sync("nonsense", 4, [0])
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (type(copy), str(copy)) == (kvferry.InvalidInput, str(raised.value))


def test_shutdown_fails_what_is_open_and_refuses_more(ctx):
    ctx.respond_and_send_async(1, 4, [0])
    ctx.shutdown()
    assert isinstance(ctx.check_context_transfer_status().failed[1], kvferry.ShutDown)
    with pytest.raises(kvferry.ShutDown):
        ctx.respond_and_send_async(2, 4, [0])


def test_threads_that_wait_beside_a_poller_share_a_transceiver(ctx, gen):
    def receive(block):
        for id in range(block, 120, 3):
            gen.pages[:, :, block] = 0
            ticket = ctx.respond_and_send_async(id, 4, [id % 16]).ticket
            gen.request_and_receive_sync(ticket, 4, [block])
            assert np.array_equal(gen.read(block), ctx.read(id % 16))

    def poll():
        reported.extend(ctx.check_context_transfer_status(1).completed)
        return len(reported) >= 120

    reported = []
    together(lambda: eventually(poll), *(lambda it=it: receive(it) for it in range(3)))
    assert sorted(reported) == list(range(120))


def test_tasks_wait_side_by_side(ctx, gen):
    async def send(id):
        await asyncio.sleep(0.001 * id)
        return await ctx.respond_and_send_async(id, 4, [15 - id])

    async def main():
        receives = [gen.request_and_receive_async(ctx.ticket(id), 4, [id]) for id in range(16)]
        return await asyncio.wait_for(asyncio.gather(*receives, *map(send, range(16))), LONG)

    assert [outcome.id for outcome in asyncio.run(main())] == 2 * list(range(16))
    assert np.array_equal(gen.pages, ctx.pages[:, :, ::-1])


def test_cancelling_a_task_cancels_its_request(ctx):
    sending = ctx.respond_and_send_async(1, 4, [0])

    async def wait(timeout):
        await asyncio.wait_for(sending, timeout)

    with pytest.raises(asyncio.TimeoutError):
        asyncio.run(wait(0.2))
    with pytest.raises(kvferry.Cancelled):
        asyncio.run(wait(LONG))
    assert ctx.held() == 0


def test_a_second_waiter_is_refused_and_cancels_nothing(ctx, gen):
    async def main():
        sending = ctx.respond_and_send_async(1, 4, [0])
        first = asyncio.ensure_future(sending)
        await asyncio.sleep(0)
        with pytest.raises(kvferry.UsageError):
            await sending
        await gen.request_and_receive_async(sending.ticket, 4, [0])
        return await first

    assert asyncio.run(main()).id == 1
