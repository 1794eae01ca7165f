"""The scripts of examples/checkpoints."""

import pytest

import prims


@pytest.mark.slow
def test_int8_keeps_the_perplexity_of_smollm2_within_2_percent(script):
    evaluator = script("checkpoints.perplexity").Evaluator()
    before, after = evaluator.perplexity(evaluator.folder), evaluator.quantized("int8")
    assert 5 < before < 30 and after.perplexity != before
    assert after.perplexity == pytest.approx(before, rel=0.02)


def test_timing_converts_a_sharded_model(script, tmp_path, monkeypatch, capsys):
    timing = script("checkpoints.timing")
    for name, value in {"HIDDEN": 32, "WORDS": 64, "SHARD_BYTES": 5000, "LAYER": {"up_proj": (64, 32)}}.items():
        monkeypatch.setattr(timing, name, value)
    assert timing.make_model(tmp_path / "model", 20480, prims.MemoryDesc((), "f16").dtype) == (20480, 4096)
    assert len(prims.Checkpoint(tmp_path / "model")) == 5 and len(list(tmp_path.glob("model/*-of-00003.*"))) == 3
    monkeypatch.setattr("sys.argv", ["timing.py", str(tmp_path), "--gigabytes", "0", "--dtype f16"])
    timing.main()
    assert "of the largest tensor" in capsys.readouterr().out.splitlines()[-1]
