import struct

import numpy as np
import pytest

from lowtide_core.compression.codecs import Compression
from lowtide_core.compression.update_codec import UpdateCodec
from lowtide_core.errors import Refused
from lowtide_core.learning.dry_run import SizeOnlyCodec
from lowtide_core.learning.tensors import ModelSpec, TensorSpec
from lowtide_core.protocol.records import Malformed

DENSE = ["none", "half", "blocks:8", "blocks:4", "blocks:3", "rotated:8", "rotated:3", "rotated:1"]
ALL = [*DENSE, "top-k:0.1"]
LARGE = 20_480


def open_link(sizes=(LARGE,), buffers=None, **compression):
    parameters = tuple(TensorSpec(f"w{index}", (size,)) for index, size in enumerate(sizes))
    return UpdateCodec(ModelSpec(parameters, TensorSpec.all_of(buffers or {})), Compression(**compression), seed=0)


def model(values, sizes=None):
    parts = np.split(np.array(values, "f4"), np.cumsum(sizes)[:-1].astype(int)) if sizes else [np.array(values, "f4")]
    return {} if sizes == () else {f"w{index}": part for index, part in enumerate(parts)}


def normal(count=LARGE):
    return np.random.default_rng(0).standard_normal(count).astype("f4")


def sent_up(link, change, round=0, residual=None):
    zero = model(np.zeros(len(change)))
    payload, residual = link.pack_update(model(change), zero, residual or {}, round, 0)
    return link.unpack_update(payload, zero)["w0"], residual


def error(arrived, values):
    return np.sum((arrived - values) ** 2) / np.sum(values**2)


def test_an_uncompressed_model_is_its_raw_numbers():
    buffers = {"variance": np.float32([3]), "batches": np.int64([7])}
    packed = open_link((2,), buffers).pack_model(model([1.5, -2]) | buffers, 0)
    assert packed == struct.pack("<qfff", 7, 3, 1.5, -2)


@pytest.mark.parametrize("codec", ALL)
@pytest.mark.parametrize("tensors", [(), (1,), (7, 300), (8192,), (5, 9001, 3, 8193)])
def test_a_run_without_training_records_the_true_size(codec, tensors):
    buffers = {"variance": np.float32([0.25, 1e-9]), "batches": np.array(5)}
    link = open_link(tensors, buffers, upload=codec, download=codec if codec in DENSE else "none")
    weights = model(normal(sum(tensors)), tensors) | buffers
    for one in (link, SizeOnlyCodec(link.spec, link.compression, 0)):
        assert len(one.pack_model(weights, 0)) == link.model_bytes
        assert len(one.pack_update(weights, weights, {}, 0, 0)[0]) == link.update_bytes
    arrived = link.unpack_model(link.pack_model(weights, 0))
    assert set(TensorSpec.all_of(arrived)) == set(TensorSpec.all_of(weights))
    assert (arrived["variance"] == buffers["variance"]).all() and arrived["batches"] == 5


@pytest.mark.parametrize(
    ("codec", "bits"), [("half", 16), ("blocks:8", 8.25), ("blocks:4", 4.25), ("rotated:2", 2.07), ("top-k:0.1", 4.8)]
)
def test_a_parameter_takes_the_bits_that_the_manual_states(codec, bits):
    assert 8 * open_link(upload=codec).update_bytes / LARGE == pytest.approx(bits, abs=0.01)


@pytest.mark.parametrize(("bits", "distortion"), [(1, 1 - 2 / np.pi), (2, 0.1188), (3, 0.03744), (4, 0.01154)])
def test_rotation_gives_heavy_tails_the_error_of_the_best_quantiser_for_normal_values(bits, distortion):
    """The distortions are from Max (1960). Removing the bias turns D into D / (1 - D)."""
    values = np.random.default_rng(1).laplace(size=LARGE).astype("f4")
    arrived, _ = sent_up(open_link(upload=f"rotated:{bits}"), values)
    assert error(arrived, values) == pytest.approx(distortion / (1 - distortion), rel=0.08)


@pytest.mark.parametrize("codec", ["blocks:3", "rotated:1"])
def test_quantisation_errors_average_out_over_rounds(codec):
    link, values = open_link(upload=codec), normal()
    arrivals = [sent_up(link, values, round)[0] for round in range(50)]
    assert error(np.mean(arrivals, axis=0), values) < error(arrivals[0], values) / 40


def test_top_k_sends_the_largest_and_error_feedback_sends_the_rest_later():
    link = open_link((4,), upload="top-k:0.25")
    first, residual = sent_up(link, [1, -8, 3, 0])
    second, residual = sent_up(link, [1, 0, 0, 2.5], 1, residual)
    assert (first.tolist(), second.tolist()) == ([0, -8, 0, 0], [0, 0, 3, 0])
    assert residual["w0"].tolist() == [2, 0, 0, 2.5]


@pytest.mark.parametrize("codec", ["blocks:3", "rotated:1", "top-k:0.1"])
def test_with_error_feedback_what_is_lost_does_not_add_up(codec):
    link, values, residual, total = open_link(upload=codec), normal(), {}, 0
    for round in range(100):
        arrived, residual = sent_up(link, values, round, residual)
        total = total + arrived
    assert error(total / 100, values) < 0.003


@pytest.mark.parametrize("settings", [{}, {"upload": "rotated:1", "error_feedback": False}])
def test_a_device_stores_nothing_unless_it_has_an_error_to_feed_back(settings):
    assert sent_up(open_link(**settings), normal())[1] == {}


@pytest.mark.parametrize("codec", ["blocks:4", "rotated:2"])
def test_normalisation_scales_neither_suffer_nor_drown_the_weights_beside_them(codec):
    link, weights = open_link((9000, 64, 9000), download=codec), normal(18_064) / 1000
    weights[9000:9064] += 1
    arrived = link.unpack_model(link.pack_model(model(weights, (9000, 64, 9000)), 0))
    assert np.abs(np.concatenate(list(arrived.values())) - weights).max() < 0.002


@pytest.mark.parametrize("codec", DENSE)
@pytest.mark.parametrize("value", [0, 1e-40, 3e38])
def test_extreme_models_arrive_finite(codec, value):
    link = open_link(download=codec)
    arrived = link.unpack_model(link.pack_model(model(np.sign(normal()) * value), 0))["w0"]
    assert float(np.abs(arrived).max()) <= 10 * value


@pytest.mark.parametrize("codec", ALL)
def test_damaged_payloads_are_refused(codec):
    link, zero = open_link(upload=codec), model(np.zeros(LARGE))
    for payload in (b"", bytes(link.update_bytes + 1), b"\xff" * link.update_bytes):
        with pytest.raises(Malformed):
            link.unpack_update(payload, zero)


@pytest.mark.parametrize(
    ("settings", "cure"),
    [
        ({"upload": "rotate:2"}, "rotated"),
        ({"upload": "blocks"}, "from 3 to 8"),
        ({"upload": "rotated:0"}, "from 1 to 8"),
        ({"upload": "half:8"}, "takes nothing"),
        ({"upload": "top-k:10%"}, "share"),
        ({"upload": "top-k:nan"}, "share"),
        ({"download": "top-k:0.1"}, "needs all its values"),
    ],
)
def test_a_wrong_codec_is_refused_with_its_cure(settings, cure):
    with pytest.raises(Refused, match=cure):
        Compression(**settings)
