import json

import pytest

import rig  # noqa: F401


@pytest.fixture(autouse=True)
def no_secret(monkeypatch):
    monkeypatch.delenv("KVFERRY_SECRET", raising=False)


@pytest.fixture
def start(tmp_path):
    """Starts engines in this process. Their folder has a model's configuration and no weights."""
    from rig.engine import Engine
    from rig.layers import Attention, stack
    from rig.servers import kvferry

    engines = []

    def start(layers=None, *, settings=None, policy="fail", model=None, connector=None, **terms):
        layers = layers or stack(*[Attention] * 4)
        config = dict(
            architectures=["LlamaForCausalLM"],
            model_type="llama",
            num_attention_heads=8,
            num_key_value_heads=getattr(layers[0], "heads", 4),
            hidden_size=256,
        )
        (tmp_path / "config.json").write_text(json.dumps(config | (model or {})))
        # Long enough that no test passes because a deadline freed its blocks.
        settings = dict(kv_transfer_timeout=600, peer_timeout=120) | (settings or {})
        connector = connector or kvferry("kv_both", policy, **settings)
        engines.append(Engine(terms.pop("folder", tmp_path), layers, connector, **terms))
        return engines[-1]

    yield start
    for engine in engines:
        engine.shutdown()
