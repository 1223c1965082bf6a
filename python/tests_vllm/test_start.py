"""What is refused at start or at first contact, and how settings are read."""

import logging
import shutil
from dataclasses import replace
from fractions import Fraction
from functools import partial

import pytest
import torch
from safetensors.torch import save_file
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.engine import FinishReason

import kvferry
from kvferry._settings import engine_config, rank_config
from kvferry._weights import fingerprint
from rig.engine import prefill, run
from rig.layers import Attention, Mamba, stack
from rig.servers import free_port

PROMPT = list(range(40))
SECRET = "0123456789abcdef"


def setting(part, **values):
    return dict(adjust=lambda config: vars(getattr(config, part)).update(values))


@pytest.mark.parametrize(
    "layer, terms, named",
    [
        (partial(Attention, kind=specs.HiddenStateCacheSpec), {}, "HiddenStateCacheSpec.*layers.0"),
        (
            partial(Attention, terms=dict(tokens_per_state=Fraction(1, 2))),
            {},
            "1/2 tokens.*layers.0",
        ),
        (Mamba, setting("cache_config", use_replayssm=True), "ReplaySSM"),
        (
            Attention,
            dict(tp=2, dcp=2, **setting("parallel_config", cp_kv_cache_interleave_size=1)),
            "--cp-kv-cache-interleave-size 16",
        ),
        (Attention, setting("aux_output_config", enable_return_routed_experts=True), "experts"),
        (Mamba, dict(settings=dict(next_turn_timeout=5)), "next_turn_timeout needs"),
    ],
)
def test_a_cache_that_cannot_be_described_is_refused_by_name(start, layer, terms, named):
    with pytest.raises(kvferry.InvalidInput, match=named):
        start(stack(layer), **terms)


@pytest.mark.parametrize(
    "settings, named",
    [
        (dict(timeout=5), "no setting 'timeout'.*kv_transfer_timeout"),
        (dict(secret=SECRET), "KVFERRY_SECRET or secret_file"),
        (dict(independent_ranks=False), "no setting 'independent_ranks'"),
        (dict(secret_file="/no/such/file"), "cannot read secret_file"),
        (dict(listen=7000), "listen is 7000"),
        (dict(listen="0.0.0.0"), "not loopback"),
        (dict(kv_transfer_timeout=-1), "kv_transfer_timeout"),
        (dict(token_axis_backends="NEW"), "token_axis_backends"),
        (dict(next_turn_timeout="1"), "next_turn_timeout"),
    ],
)
def test_a_bad_setting_is_refused_by_name(start, settings, named):
    with pytest.raises(kvferry.InvalidInput, match=named):
        start(settings=settings)


def test_a_foreign_handshake_is_refused(start):
    with pytest.raises(kvferry.InvalidInput, match="another connector with a handshake"):
        start().scheduler.connector.set_xfer_handshake_metadata_pp_aware({(0, 0): object()})


def refusal(p, d, caplog):
    logging.getLogger("kvferry").addHandler(caplog.handler)
    name = d.add(PROMPT, prefill(p, PROMPT))
    run(p, d, until=lambda: d.is_idle)
    assert d.outputs[name].finish_reason == FinishReason.ERROR and d.used_blocks == 0
    return caplog.text


def repacked(**terms):
    return dict(layers=stack(partial(Attention, backend="NEW", **terms)))


def long_rope(max_model_len):
    factors = dict(short_factor=[1.0] * 16, long_factor=[2.0] * 16)
    rope = dict(rope_type="longrope", original_max_position_embeddings=256, **factors)
    return dict(
        model=dict(rope_parameters=rope), **setting("model_config", max_model_len=max_model_len)
    )


def quantised(mode):
    return dict(layers=stack(partial(Attention, terms=dict(dtype=torch.uint8, kv_quant_mode=mode))))


@pytest.mark.parametrize(
    "ours, theirs, named",
    [
        (repacked(), dict(layers=stack(Attention)), "NEW pages of 16"),
        (repacked(), repacked() | dict(block_size=32), "NEW pages of 32"),
        (repacked(), repacked() | dict(layout="LBNHC"), "token-major"),
        (
            repacked(packing="keys before values"),
            repacked(packing="keys before values") | dict(tp=2),
            "in 2 shards",
        ),
        (quantised(specs.KVQuantMode.FP8_PER_TENSOR), quantised(specs.KVQuantMode.NVFP4), "NVFP4"),
        ({}, dict(model=dict(rope_theta=5e5)), "RoPE"),
        (long_rope(256), long_rope(512), "RoPE"),
        ({}, dict(layers=stack(*[Attention] * 5)), "layers"),
        (dict(settings=dict(model="old")), dict(settings=dict(model="new")), "weights new"),
    ],
)
def test_another_page_format_or_model_is_incompatible(start, caplog, ours, theirs, named):
    p, d = start(**ours), start(**theirs)
    assert named in refusal(p, d, caplog)
    assert d.transfers("receive", "incompatible")


def test_weights_are_known_by_their_contents_and_not_their_path(start, caplog, tmp_path):
    start()
    weights = {name: torch.randn(64, 64) for name in "abc"}

    def on(folder, *shards):
        (folder := tmp_path / folder).mkdir()
        shutil.copy(tmp_path / "config.json", folder)
        for number, shard in enumerate(shards):
            save_file(shard, folder / f"{number}.safetensors", metadata=dict(format="pt"))
        return start(folder=folder)

    p = on("first", weights)
    d = on("resharded", {"c": weights["c"]}, {it: weights[it] for it in "ab"})
    name = d.add(PROMPT, prefill(p, PROMPT))
    run(p, d)
    assert d.computed[name] == 3
    tuned = on("tuned", weights | {"b": weights["b"] + 1e-3})
    assert fingerprint(tmp_path / "tuned") in refusal(p, tuned, caplog)


def test_the_weights_of_a_model_from_the_hub_are_found_in_its_cache(start, tmp_path):
    from kvferry.vllm._identity import weights

    repository = tmp_path / "hub/models--maker--tiny"
    (snapshot := repository / "snapshots" / ("a" * 40)).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(snapshot.name)
    save_file({"a": torch.ones(4)}, snapshot / "model.safetensors")
    config = start().config
    config.load_config.download_dir = str(tmp_path / "hub")
    for source, name in (("maker/tiny", fingerprint(snapshot)), ("s3://b/tiny", "s3://b/tiny")):
        config.model_config.model = source
        assert weights(config) == name


def test_another_secret_is_refused_and_a_file_serves_as_the_variable_does(
    start, caplog, monkeypatch, tmp_path
):
    (file := tmp_path / "secret").write_text(SECRET + "\n")
    p = start(settings=dict(secret_file=str(file)))
    monkeypatch.setenv("KVFERRY_SECRET", SECRET)
    d = start()
    name = d.add(PROMPT, prefill(p, PROMPT))
    run(p, d)
    assert d.computed[name] == 3
    monkeypatch.setenv("KVFERRY_SECRET", SECRET[::-1])
    assert "not signed with this server's secret" in refusal(p, start(), caplog)


@pytest.mark.parametrize("secret, host", [(None, "127.0.0.1"), (SECRET, "127.0.0.3")])
def test_only_with_a_secret_does_it_listen_on_vllms_host_address(start, monkeypatch, secret, host):
    monkeypatch.setenv("VLLM_HOST_IP", "127.0.0.3")
    if secret:
        monkeypatch.setenv("KVFERRY_SECRET", secret)
    p, d = start(tp=2), start()
    params = prefill(p, PROMPT)
    name = d.add(PROMPT, params)
    run(p, d)
    assert params["ticket"].startswith(f"{host}:") and d.computed[name] == 3


def test_data_parallel_engines_take_ports_in_turn(start):
    port = free_port()
    p = start(
        settings=dict(listen=f"127.0.0.1:{port - 3}"),
        **setting("parallel_config", data_parallel_index=3),
    )
    assert prefill(p, PROMPT)["ticket"].startswith(f"127.0.0.1:{port}/")


@pytest.mark.parametrize(
    "settings, listen, advertise",
    [
        ({}, "10.1.1.1:0", None),
        (dict(listen="0.0.0.0:7000"), "0.0.0.0:7002", "10.1.1.1"),
        (dict(listen="[::]:7000", advertise="[fd00::1]:9000"), "[::]:7002", "[fd00::1]:9002"),
        (dict(listen="fd00::1"), "[fd00::1]:0", None),
        (dict(advertise="prefill.example"), "0.0.0.0:0", "prefill.example"),
    ],
)
def test_addresses_of_a_third_rank(settings, listen, advertise):
    config = replace(engine_config(settings), secret=SECRET.encode())
    config = rank_config(config, 2, lambda: "10.1.1.1")
    assert (config.listen, config.advertise) == (listen, advertise)


def test_only_loopback_may_be_dialled_without_a_secret(monkeypatch):
    assert engine_config({}).allowed_peers == ("127.0.0.0/8", "::1")
    monkeypatch.setenv("KVFERRY_SECRET", SECRET)
    assert engine_config({}).allowed_peers is None
