"""What becomes of requests and blocks. `run` ends only when no engine holds either."""

import logging
import random
import select
import socket
import time
from unittest import mock

import pytest
import torch
from vllm.lora.request import LoRARequest
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.engine import FinishReason

from rig.engine import SAMPLED, prefill, run
from rig.layers import Attention, Mamba, stack
from rig.servers import kvferry

HYBRID = stack(Attention, Mamba)


def fresh(length=50):
    return random.choices(range(500), k=length)


def assert_loaded(engine, name):
    assert (engine.outputs[name].finish_reason, engine.computed[name]) == (FinishReason.LENGTH, 3)


def assert_policy_applied(engine, name, prompt):
    if engine.config.kv_transfer_config.kv_load_failure_policy == "fail":
        expected = (FinishReason.ERROR, 0)
    else:
        expected = (FinishReason.LENGTH, len(prompt) + 2)
    assert (engine.outputs[name].finish_reason, engine.computed[name]) == expected


def occupy(engine):
    """Fills the only seat of an engine with max_num_seqs=1. It runs until it is aborted."""
    name = engine.add(fresh(2), tokens=400)
    run(engine, until=lambda: engine.computed[name])
    return name


either_policy = pytest.mark.parametrize("policy", ["fail", "recompute"])


def test_a_request_without_params_is_served_as_usual(start):
    engine = start()
    name = engine.add(fresh())
    run(engine)
    assert engine.computed[name] == 52 and engine.outputs[name].kv_transfer_params is None


def test_a_queued_request_keeps_its_cache_past_prefills_deadline(start):
    p, d = start(tp=2, settings=dict(kv_transfer_timeout=5)), start(tp=2, max_num_seqs=1)
    busy, prompt = occupy(d), fresh()
    name = d.add(prompt, prefill(p, prompt))
    d.step()
    # A later send that nobody holds shows when the deadline has passed.
    prefill(p, fresh())
    run(p, until=lambda: len(p.transfers("send", "timed_out")) >= 2)
    d.abort(busy)
    run(p, d)
    assert_loaded(d, name)


def test_prefill_frees_the_cache_of_a_decode_that_died_with_the_request_queued(start):
    p, d = start(settings=dict(kv_transfer_timeout=2)), start(max_num_seqs=1)
    occupy(d)
    d.add(prompt := fresh(), prefill(p, prompt))
    d.step()
    run(p, until=lambda: p.ranks[0].connector._worker.transceiver.status()["links"])
    d.shutdown()
    run(p)
    assert p.transfers("send", "timed_out")


@pytest.mark.parametrize("overlapped", [False, True])
def test_an_abort_on_decode_at_any_moment_frees_both_sides(start, overlapped):
    p, d = start(HYBRID, tp=2), start(HYBRID, pp=2 - overlapped, async_scheduling=overlapped)
    for ctx_is_ready in (False, True):
        for steps in range(12):
            name = d.add(prompt := fresh(), prefill(p, prompt))
            for _ in range(steps):
                if ctx_is_ready:
                    p.step()
                d.step()
                time.sleep(0.001)
            d.abort(name)
            run(p, d)
    name = d.add(prompt := fresh(), prefill(p, prompt))
    run(p, d)
    assert_loaded(d, name)
    assert d.transfers("receive", "cancelled")


def test_an_abort_in_decodes_queue_frees_prefill(start):
    p, d = start(), start(max_num_seqs=1)
    occupy(d)
    name = d.add(prompt := fresh(), prefill(p, prompt))
    d.step()
    d.abort(name)
    d.step()
    run(p)
    assert p.transfers("send", "declined")


def test_an_abort_on_prefill_at_any_moment_sends_nothing(start):
    p = start(HYBRID, max_num_batched_tokens=16, async_scheduling=True)
    for steps in range(5):
        name = p.add(fresh(70), {"do_remote_decode": True}, 1)
        for _ in range(steps):
            p.step()
        p.abort(name)
        run(p)
    assert not p.stats


def test_the_api_servers_stand_in_for_a_rejected_request_frees_prefill(start):
    p, d = start(), start()
    d.abort(d.add([0], prefill(p, fresh())))
    run(p, d)
    assert p.transfers("send", "declined")


@pytest.mark.parametrize("is_stand_in", [True, False])
def test_an_abort_does_not_harm_a_slow_rank_of_a_request_with_the_same_params(start, is_stand_in):
    p, d = start(tp=2), start(tp=2)
    params = prefill(p, prompt := fresh())
    slow = d.ranks[1].connector._worker
    with mock.patch.object(slow, "carry_out") as delayed:
        name = d.add(prompt, params)
        d.step()
        d.abort(d.add([0] if is_stand_in else prompt, params))
        run(p, d, until=lambda: d.transfers("receive"))
        # Time for a decline to arrive, if rank 0 sent one.
        time.sleep(0.2)
    for call in delayed.call_args_list:
        slow.carry_out(*call.args)
    run(p, d)
    assert_loaded(d, name)


def test_a_full_prefix_hit_loads_nothing_and_frees_prefill(start):
    p, d, prompt = start(), start(), fresh(49)
    d.add(prompt)
    run(d)
    name = d.add(prompt, prefill(p, prompt))
    run(p, d)
    assert_loaded(d, name)
    assert p.transfers("send", "declined") and not d.stats


@pytest.mark.parametrize("model", [None, HYBRID])
@pytest.mark.parametrize("overlapped", [False, True])
def test_preemption_on_both_sides(start, model, overlapped):
    terms = dict(blocks=40, async_scheduling=overlapped, scheduler_reserve_full_isl=False)
    p = start(model, max_num_batched_tokens=64, long_prefill_token_threshold=16, **terms)
    d = start(model, **terms)
    prompts = {
        p.add(it, {"do_remote_decode": True}, 1): it for it in (fresh(200) for _ in range(6))
    }
    requests = list(p.scheduler.requests.values())

    def route():
        for name in prompts.keys() & p.outputs.keys():
            name = d.add(prompts.pop(name), p.outputs[name].kv_transfer_params, tokens=110)
            requests.append(d.scheduler.requests[name])
        return not prompts

    run(p, d, until=route)
    run(p, d)
    assert [it.finish_reason for it in d.outputs.values()] == [FinishReason.LENGTH] * 6
    assert len(d.transfers("receive")) == 6
    assert all(any(it.num_preemptions for it in side) for side in (requests[:6], requests[6:]))


@pytest.mark.parametrize("role", ["kv_producer", "kv_consumer"])
def test_both_sides_may_have_the_same_role(start, role):
    terms = dict(connector=kvferry(role, kv_transfer_timeout=600), async_scheduling=True)
    p, d = start(**terms), start(**terms)
    name = d.add(prompt := fresh(), prefill(p, prompt))
    run(p, d)
    assert_loaded(d, name)
    assert p.scheduler.requires_kv_delivery


@pytest.mark.parametrize("samples_on_prefill", [1, 3])
def test_the_samples_of_one_request_share_one_send(start, samples_on_prefill):
    p, d = start(HYBRID, max_num_seqs=2), start(HYBRID, tp=2, max_num_seqs=1)
    prompt, ask = fresh(), {"do_remote_decode": True}
    for it in range(samples_on_prefill):
        last = p.add(prompt, ask, 1, name=f"{it}_parent")
    run(p, until=lambda: last in p.outputs)
    params = p.outputs[last].kv_transfer_params
    names = [d.add(prompt, params, name=f"{it}_parent") for it in range(3)]
    run(p, d)
    for name in names:
        assert_loaded(d, name)
    assert len(p.transfers("send")) == 1


def test_samples_may_go_to_different_decode_engines_in_turn(start):
    p, decodes, prompt = start(), [start(), start(tp=2)], fresh()
    names = [p.add(prompt, {"do_remote_decode": True}, 1, name=f"{it}_parent") for it in range(2)]
    run(p, until=lambda: names[1] in p.outputs)
    for d, name in zip(decodes, names, strict=True):
        d.add(prompt, p.outputs[names[1]].kv_transfer_params, name=name)
        run(p, d, until=lambda: name in d.outputs)  # noqa: B023
        assert_loaded(d, name)
    run(p, *decodes)


def test_a_router_may_retry_a_failed_load_on_another_decode(start):
    p, other, d = start(), start(settings=dict(model="other")), start(tp=2)
    params = prefill(p, prompt := fresh())
    failed = other.add(prompt, params)
    run(p, other, until=lambda: other.is_idle)
    assert_policy_applied(other, failed, prompt)
    name = d.add(prompt, params)
    run(p, d, other)
    assert_loaded(d, name)


def test_a_request_that_recomputes_frees_prefill(start):
    p = start(stack(Attention))
    d = start(stack(Attention), policy="recompute")
    params = prefill(p, prompt := fresh())
    # One rank's refusal, as when it has too many requests.
    worker = d.ranks[0].connector._worker
    worker._cache = type("Broken", (), dict(tables=lambda *_: [[10**6]]))()
    name = d.add(prompt, params)
    run(p, d)
    assert_policy_applied(d, name, prompt)
    assert p.transfers("send", "declined")


@either_policy
def test_params_that_were_used_up_fail_at_once(start, policy):
    p, first, d = start(), start(), start(tp=2, policy=policy)
    params = prefill(p, prompt := fresh())
    first.add(prompt, params)
    run(p, first)
    name = d.add(prompt, params)
    run(p, d)
    assert_policy_applied(d, name, prompt)
    assert len(d.transfers("receive", "stale_ticket")) == 2


@either_policy
def test_a_prefill_that_is_gone_and_then_restarted(start, policy):
    p, d = start(HYBRID), start(HYBRID, tp=2, policy=policy)
    prompts = [fresh(), fresh()]
    params = [prefill(p, it) for it in prompts]
    p.shutdown()
    gone = d.add(prompts[0], params[0])
    run(d)
    assert_policy_applied(d, gone, prompts[0])

    p = start(HYBRID, settings=dict(listen=params[0]["ticket"].split("/")[0]))
    stale, name = d.add(prompts[1], params[1]), d.add(prompt := fresh(), prefill(p, prompt))
    run(p, d)
    assert_policy_applied(d, stale, prompts[1])
    assert_loaded(d, name)
    assert d.transfers("receive", "stale_ticket")


@either_policy
def test_malformed_params_fail_only_their_request(start, policy):
    p, d = start(), start(tp=2, policy=policy, enable_prefix_caching=False)
    params = prefill(p, prompt := fresh())
    wrong = [None, "", "nonsense", "é\n", "x" * 10_000, -1, 0, 1.5, True, 2**63, [], {"a": 1}]
    cases = [params | {key: it} for key in ("ticket", "tokens") for it in wrong]
    cases += [params | {"digest": it} for it in wrong[3:]] + [{"do_remote_prefill": 1}]
    names = [d.add(prompt, it) for it in cases]
    run(p, d, until=lambda: d.is_idle)
    for name in names:
        assert_policy_applied(d, name, prompt)
    name = d.add(prompt, params)
    run(p, d)
    assert_loaded(d, name)


@pytest.mark.parametrize("params", ["text", 5, [1], {}, {"ticket": 5}, {"do_remote_decode": 0}])
def test_params_that_ask_for_nothing_are_ignored(start, params):
    engine = start()
    name = engine.add(fresh(), params)
    run(engine)
    assert engine.computed[name] == 52


@either_policy
@pytest.mark.parametrize("difference", ["token", "length", "adapter"])
def test_the_cache_of_another_prompt_is_refused_and_freed(start, policy, difference, caplog):
    p, d = start(), start(policy=policy)
    params = prefill(p, prompt := fresh())
    prompt = {"token": [501, *prompt[1:]], "length": prompt[:-5]}.get(difference, prompt)
    lora = LoRARequest("tuned", 1, "unused") if difference == "adapter" else None
    logging.getLogger("kvferry").addHandler(caplog.handler)
    name = d.add(prompt, params, lora=lora)
    run(p, d)
    assert_policy_applied(d, name, prompt)
    assert "another prompt or LoRA adapter" in caplog.text


@pytest.mark.parametrize("model", [None, HYBRID])
def test_prompt_embeddings_are_loaded_only_from_their_own_cache(start, model):
    p, d = start(model), start(model)
    ours, theirs = torch.randn(2, 50, 8)
    loaded, refused = (d.add(ours, prefill(p, it)) for it in (ours, theirs))
    run(p, d)
    assert_loaded(d, loaded)
    assert_policy_applied(d, refused, ours)


@pytest.mark.parametrize("bound", ["signature", "allowed_peers"])
def test_a_forged_address_is_not_dialled(start, monkeypatch, bound):
    if bound == "signature":
        monkeypatch.setenv("KVFERRY_SECRET", "0123456789abcdef")
    settings = dict(allowed_peers=["127.0.0.1"]) if bound == "allowed_peers" else {}
    p, d = start(), start(settings=settings)
    params = prefill(p, prompt := fresh())
    with socket.create_server(("127.0.0.2", 0)) as bystander:
        _, rest = params["ticket"].split("/", 1)
        forged = params | {"ticket": f"127.0.0.2:{bystander.getsockname()[1]}/{rest}"}
        d.abort(d.add(prompt, forged))
        refused = d.add(prompt, forged)
        run(d)
        assert_policy_applied(d, refused, prompt)
        name = d.add(prompt, params)
        run(p, d)
        assert_loaded(d, name)
        assert not select.select([bystander], [], [], 0)[0]


def test_a_prompt_that_cannot_be_handed_over_is_left_to_decode(start):
    p = start(HYBRID)
    assert prefill(p, [5]) is None
    assert prefill(p, fresh(), prompt_logprobs=1) is None
    assert p.used_blocks == 0


def test_state_that_has_run_past_the_prompt_is_not_sent(start):
    p, d, prompt = start(HYBRID), start(HYBRID), fresh()
    params = prefill(p, prompt, tokens=4, min_tokens=4)
    name = d.add(prompt, params)
    run(p, d)
    assert d.outputs[name].finish_reason == FinishReason.LENGTH


def test_full_attention_is_sent_although_prefill_went_on(start):
    p, d, prompt = start(), start(), fresh()
    name = d.add(prompt, prefill(p, prompt, tokens=20))
    run(p, d)
    assert_loaded(d, name)


def test_sleep_and_wake_on_both_sides(start):
    p, d = start(tp=2), start(pp=2)
    for sleeper in (p, d, p):
        sleeper.sleep()
        sleeper.sleep()
        sleeper.wake()
        sleeper.wake()
        name = d.add(prompt := fresh(), prefill(p, prompt))
        run(p, d)
        assert_loaded(d, name)


def test_requests_that_queue_while_decode_sleeps_are_served_or_aborted(start):
    p, d = start(), start(tp=2)
    d.scheduler.set_pause_state(PauseState.PAUSED_NEW)
    d.sleep()
    kept, aborted = (d.add(it, prefill(p, it)) for it in (fresh(), fresh()))
    d.abort(aborted)
    d.step()
    d.wake()
    d.scheduler.set_pause_state(PauseState.UNPAUSED)
    run(p, d)
    assert_loaded(d, kept)


def test_a_send_that_is_open_when_prefill_sleeps_is_still_reported(start):
    p = start(tp=2)
    prefill(p, fresh())
    p.step()
    for rank in p.ranks:
        rank.connector.unregister_kv_caches()
    p.wake()
    run(p)
    assert len(p.transfers("send", "shut_down")) == 2


@pytest.mark.parametrize("place", [0, 1])
def test_under_multiconnector(start, place):
    children = [dict(kv_connector="Idle", kv_connector_module_path="rig.idle", kv_role="kv_both")]
    children.insert(place, kvferry("kv_both", kv_transfer_timeout=600))
    multi = dict(
        kv_connector="MultiConnector",
        kv_role="kv_both",
        kv_connector_extra_config=dict(connectors=children),
    )
    p, d = start(HYBRID, connector=multi), start(HYBRID, tp=2, connector=multi)
    name = d.add(prompt := fresh(), prefill(p, prompt))
    run(p, d)
    assert_loaded(d, name)
    summary = d.scheduler.connector.build_kv_connector_stats(d.stats[0]).reduce()
    assert summary["KvferryConnector"]["receives completed"] >= 1


@pytest.mark.parametrize("overlapped", [False, True])
def test_prefill_takes_the_last_turns_cache_back_from_decode(start, overlapped):
    p = start(policy="recompute")
    d = start(tp=2, settings=dict(next_turn_timeout=600), async_scheduling=overlapped)
    first = d.add(prompt := fresh(), prefill(p, prompt), tokens=60)
    run(p, d, until=lambda: first in d.outputs)

    prompt += [SAMPLED] * 60 + fresh(10)
    second = p.add(prompt, d.outputs[first].kv_transfer_params, 1)
    run(p, d, until=lambda: second in p.outputs)
    assert p.computed[second] == 11
    name = d.add(prompt, p.outputs[second].kv_transfer_params)
    run(p, d, until=lambda: name in d.outputs)
    assert_loaded(d, name)

    # A turn whose history was edited computes it, and frees decode's cache.
    third = p.add(edited := fresh(130), d.outputs[name].kv_transfer_params, 1)
    run(p, d, until=lambda: third in p.outputs and d.is_idle)
    assert p.computed[third] == len(edited) and d.used_blocks == 0
