"""examples/model_time.py on small models: both sides compute the same logits, or nothing is timed."""

import numpy
import pytest

import prims


@pytest.fixture(scope="module")
def example(script):
    return script("model_time")


def matches(example, engine):
    models = example.torch_models
    config = models.GPT2._replace(n_layer=2, n_head=2, n_embd=128, n_positions=8)
    yield example.resnet_match(models.resnet_weights((2, 1, 1, 1), 8), 2, engine, size=32)
    yield example.gpt2_match(config, models.gpt2_weights(config, 104), 16, engine)


def test_it_times_both_sides(example, engine):
    for match in matches(example, engine):
        found = example.times(match, engine, with_compile=False)
        assert list(found) == ["prims", "eager"] and min(found.values()) > 0


def test_it_refuses_logits_that_differ(example):
    for match in matches(example, engine := prims.Engine("cpu")):
        with pytest.raises(SystemExit, match="our logits differ"):
            example.times(match._replace(argument=match.argument.flip(-1)), engine, with_compile=False)


def test_the_seeded_models_have_the_published_sizes(example):
    weights = example.torch_models.resnet_weights()
    assert sum(numpy.size(values) for name, values in weights.items() if "running" not in name) == 25_557_032
