"""The plug-in is inert until it is switched on, and refuses what it cannot serve."""

import sys
from importlib import metadata

import pytest

import kvferry.sglang
from kvferry.sglang._options import Options
from rig.servers import PATIENCE, Server


def test_it_does_nothing_until_it_is_switched_on(monkeypatch):
    [plugin] = metadata.entry_points(group="sglang.srt.plugins", name="kvferry")
    monkeypatch.delenv("KVFERRY_SGLANG", raising=False)
    plugin.load()()
    assert "kvferry.sglang._hooks" not in sys.modules


@pytest.mark.parametrize("version", ["0.5.22", "0.5.230", "0.6.0"])
def test_another_release_is_refused(monkeypatch, version):
    monkeypatch.setenv("KVFERRY_SGLANG", "1")
    monkeypatch.setattr(metadata, "version", lambda _: version)
    with pytest.raises(SystemExit, match=f"fits SGLang 0.5.23, not {version}"):
        kvferry.sglang.register()


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ("yes", "neither 1 nor JSON"),
        ("[1]", "JSON object"),
        ('{"lisen": "a"}', "no setting 'lisen'"),
        ('{"secret": "0123456789abcdef"}', "secret_file"),
        ('{"draft_cache": 1}', "not true or false"),
    ],
)
def test_bad_settings_are_refused(monkeypatch, settings, reason):
    monkeypatch.setenv("KVFERRY_SGLANG", settings)
    with pytest.raises(SystemExit, match=reason):
        kvferry.sglang.register()


@pytest.mark.parametrize("settings", ["1", '{"kv_transfer_timeout": null}'])
def test_the_deadline_is_sglang_s_by_default(monkeypatch, settings):
    monkeypatch.setenv("KVFERRY_SGLANG", settings)
    assert Options.from_environment(300).config.kv_transfer_timeout == 300


@pytest.mark.parametrize(
    ("flags", "environment", "reason"),
    [
        ("", {"KVFERRY_SGLANG": ""}, "invalid choice: 'kvferry'"),
        ("--disaggregation-enable-kv-checksum", {}, "its own setting is checksums"),
        ("--disaggregation-decode-allocation-policy prefill_complete", {}, "other than Mooncake"),
    ],
    ids=["off", "checksum", "policy"],
)
def test_a_server_that_cannot_work_does_not_start(fleet, flags, environment, reason):
    server = fleet.start(Server, "refused", fleet.model("gqa"), "decode", flags, **environment)
    server.process.join(PATIENCE)
    assert server.process.exitcode
    assert reason in server.log.read_text()
