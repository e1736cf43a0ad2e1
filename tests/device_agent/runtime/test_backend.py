import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from device_agent.profiling.graphs import DEFAULT_GRAPHS, SavedGraphs
from lowtide_coordinator.storage.summary import summarise
from lowtide_core.data.examples import Input
from lowtide_core.errors import Failed, Refused
from lowtide_core.learning.backends.memory import FreeMemory
from lowtide_core.learning.traced.graphs import Graphs
from lowtide_core.learning.traced.requests import GRAPH, GraphRequest
from lowtide_core.protocol import records
from lowtide_core.protocol.messages import Chunk
from lowtide_core.protocol.records import Malformed
from lowtide_core.protocol.topics import COORDINATOR
from lowtide_core.runtime.calls import Declined
from tests.support import run_tiny, tiny
from tests.support.testbeds.real_devices import RealDevices, device, furthest, own_files, trained

SMALL = {"rounds": 2, "fleet.devices": 2, "data.samples_per_device": 10}


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    return own_files(tmp_path_factory.mktemp("own")) / "own.py"


@pytest.fixture
def shelf(tmp_path_factory):
    return lambda settings, *devices: RealDevices(tmp_path_factory.mktemp("run"), tiny(SMALL | settings), *devices)


def test_a_users_model_trains_on_devices_that_have_no_copy_as_it_does_on_those_that_have(shelf, own):
    settings = {"model.name": f"{own}:normed", "data.samples_per_device": 21, "training.momentum": 0.5}
    with_copies = shelf(settings, *[device(model=f"{own}:normed")] * 2)
    without = shelf(settings, device("numpy"), device("torch", shares_versions=False))
    assert furthest(trained(with_copies)[0], trained(without)[0]) < 1e-5
    assert not with_copies.graph_calls("device-0")

    graphs = sum(len(blob) for key, blob in without.disks["device-0"].blobs.blobs.items() if key.startswith(GRAPH))
    more = summarise(without.store).bytes["down"] - summarise(with_copies.store).bytes["down"]
    assert 2 * graphs < more < 4 * graphs
    first, second = summarise(without.store).software.values()
    assert (first.backend, first.numpy) == ("numpy", np.__version__) and first.architecture and first.lowtide
    assert (second.backend, second.numpy, second.architecture) == ("torch", "", "")


def test_a_model_that_squeezes_its_outputs_trains_on_a_last_batch_of_one(shelf, own):
    settings = {"rounds": 1, "data.samples_per_device": 11}
    plain, squeezing = f"{own}:linear", f"{own}:squeezing"
    expected = trained(shelf(settings | {"model.name": plain}, *[device(model=plain)] * 2))[0]
    found = trained(shelf(settings | {"model.name": squeezing}, device("numpy"), device(model=squeezing)))[0]
    assert furthest(expected, found) < 1e-6


def rows_of_ids(path, dtype, fraction=0):
    rng = np.random.default_rng(0)
    np.savez(path, x=(rng.integers(1, 4, (40, 2)) + fraction).astype(dtype), y=rng.integers(2, size=40))
    return str(path)


@pytest.mark.parametrize(
    ("name", "dtype", "fraction"),
    [("Tabular", "float32", [0, 0.7]), ("Tabular", "uint8", 0), ("Padded", "int64", 0), ("FromOne", "int64", 0)],
)
def test_a_graph_gets_ids_and_the_numbers_beside_them_as_the_module_does(shelf, own, tmp_path, name, dtype, fraction):
    model, data = f"{own}:{name}", rows_of_ids(tmp_path / "rows.npz", dtype, fraction)
    settings = {"rounds": 1, "model.name": model, "data.dataset": data}
    models = [trained(shelf(settings, *[each] * 2))[0] for each in (device("numpy"), device(model=model))]
    assert furthest(*models) < 1e-6


def test_a_device_does_not_round_its_data_to_the_type_of_the_coordinators(shelf, own, tmp_path):
    whole, floats = rows_of_ids(tmp_path / "a.npz", "int64"), rows_of_ids(tmp_path / "b.npz", "float32", [0, 0.7])
    settings = {"rounds": 1, "model.name": f"{own}:Tabular", "data.dataset": whole, "data.partition": "local"}
    world = shelf(settings, device("numpy", data=whole), device("numpy", data=floats)).start().run()
    refusals = [notice for notice in world.notices if "would change this device's float32 values" in notice]
    assert "device-1" in "".join(refusals) and "device-0" not in "".join(refusals)


def test_an_agent_starts_without_importing_what_few_runs_need():
    script = "import sys, device_agent.runtime.service; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "filelock", "device_agent.bundles.remote", "lowtide_core.flower.client"} & set(imported)


def test_a_restarted_device_downloads_no_graph_again(shelf):
    world = shelf({"rounds": 3}, device("numpy"), device()).joined()
    asked = world.graph_calls("device-0")
    for round in (0, 2):
        world.run(until=lambda: world.round >= round).crash("device-0", 1)  # noqa: B023
    assert asked and world.run().graph_calls("device-0") == asked and world.records[0].trainings == 3


def test_a_device_that_is_killed_in_a_long_download_keeps_its_count_of_the_bytes(shelf, own, monkeypatch):
    def downloaded(world):
        return summarise(world.run().store).bytes["down"]

    monkeypatch.setattr("device_agent.energy.ledger._UNSAVED_BYTES", 1000)
    settings = {"model.name": f"{own}:partly_frozen"}  # with 25 kB of frozen weights
    whole, killed = (shelf(settings, device("numpy"), device("numpy")).start() for _ in range(2))
    blobs = killed.disks["device-0"].blobs
    killed.run(until=lambda: any(len(blob) > 25_000 for blob in blobs.blobs.values())).crash("device-0", 1)
    assert downloaded(killed) > downloaded(whole) - 5000


def test_a_download_starts_again_soon_after_each_restart_of_the_coordinator(shelf):
    def chunks():
        return sum(isinstance(message, Chunk) for _, message in world.published)

    world = shelf({"mode": "cfa", "rounds": 1}, device("numpy"), device()).start()  # it fetches the initial weights
    for _ in range(2):
        world.blocked = lambda publish, _: isinstance(publish.packet.message, Chunk)
        before = chunks()
        world.run(until=lambda: chunks() > before).crash(COORDINATOR, 1)  # noqa: B023
        world.run(until=lambda: world.nodes[COORDINATOR].alive)
    world.blocked = lambda *_: False
    world.run(until=lambda: world.records[0].active or world.records[0].problem)
    assert world.bus.now < 60 and not world.records[0].problem


def test_a_model_that_does_not_trace_says_which_part_and_falls_back_on_a_copy(shelf, own):
    model = f"{own}:branching"
    world = shelf({"model.name": model}, device(model=model), device(), device("numpy", model=model)).joined()
    with_copy, without, on_numpy = world.records
    assert with_copy.active and "--model FILE.py:NAME" in without.problem
    for text in (without.problem, on_numpy.problem, next(each for each in world.notices if "A device then" in each)):
        assert "in Gate '1' at own.py" in text and "`if x.sum() > 0:`" in text


def test_a_replay_on_numpy_refuses_such_a_model_before_it_starts(tmp_path, own):
    with pytest.raises(Refused, match=r"in Gate '1'.*fleet\.backend"):
        run_tiny(tmp_path / "run", {"model.name": f"{own}:branching", "fleet.backend": "numpy"})


def test_a_loss_that_does_not_trace_is_named_in_place_of_the_model(tmp_path):
    (tmp_path / "loss.py").write_text("def positive(outputs, targets):\n    return outputs[outputs > 0].sum()")
    with pytest.raises(Refused, match=r"The loss positive cannot be traced at loss\.py, line 2"):
        run_tiny(tmp_path / "run", {"training.loss": f"{tmp_path}/loss.py:positive", "fleet.backend": "numpy"})


def test_saved_graphs_replace_earlier_graphs_and_no_other_file(tmp_path):
    saved, model = SavedGraphs.read(DEFAULT_GRAPHS), tmp_path / "model.py"
    for _ in range(2):
        saved.write(tmp_path / "graphs")
    model.write_text("import torch")
    with pytest.raises(Refused, match="holds no graphs"):
        saved.write(model)
    assert model.read_text() == "import torch"


def test_auto_takes_what_works_and_fits_and_a_device_that_cannot_train_says_so_as_it_joins(shelf, monkeypatch):
    monkeypatch.setattr("device_agent.runtime.backend._library_bytes", {"torch": 250e6, "numpy": 0}.get)
    small, tiny_, swapping = FreeMemory(100e6, 100e6), FreeMemory(1e6, 1e6), FreeMemory(1e6, 1e9)
    able = device(), device(broken="torch"), device(free=small), device(free=swapping)
    unable = device("torch", broken="torch"), device("torch", free=small), device(free=tiny_)
    world = shelf({}, *able, *unable).joined()
    assert [each.software.backend for each in world.records] == ["torch", "numpy", "numpy", "torch", "", "", ""]
    for record, cause in zip(world.records[4:], ("torch dies here", "100 MB are free", "1 MB are free"), strict=True):
        assert cause in record.problem and f"Cannot take part in run 5eed: {record.problem}" in world.notices
    assert [each.trainings for each in world.run().records[4:]] == [0, 0, 0]


def test_an_optimiser_that_only_torch_has_needs_torch_but_no_copy(shelf, own):
    settings = {"model.name": f"{own}:normed", "training.optimizer": "adadelta"}
    assert (
        "Only torch has the optimiser adadelta"
        in shelf(settings, device("numpy"), device()).joined().records[0].problem
    )
    models = [trained(shelf(settings, *[each] * 2))[0] for each in (device(), device(model=f"{own}:normed"))]
    assert furthest(*models) < 1e-5


def test_a_device_cannot_make_the_coordinator_trace_without_bound(shelf):
    world, answers = shelf({}, device(), device()).joined(), []
    agent = world.nodes["device-0"].machine

    def ask():
        for request in (GraphRequest("head", 1, 1), *(GraphRequest("step", 12 + more) for more in range(25))):
            try:
                answers.append((yield from agent.calls.call(COORDINATOR, GRAPH, 0, records.pack(request))))
            except Declined as error:
                answers.append(str(error))

    world.blocked = lambda publish, _: type(publish.packet.message).__name__ == "CheckIn"  # so that the run waits
    agent.scheduler.start(ask())
    world.run(until=lambda: len(answers) == 26)
    assert "no cut 1" in answers[0] and "1 to 11 samples" in answers[1] and "at most 24 graphs" in answers[25]
    assert not [notice for notice in world.notices if "1 to 11 samples" in notice]


def test_a_graph_that_does_not_fit_the_model_is_refused():
    saved, step = SavedGraphs.read(DEFAULT_GRAPHS), GraphRequest("step", 10)
    first, *others = saved.spec.parameters
    wider = replace(saved.spec, parameters=(replace(first, shape=(300, 784)), *others))
    with pytest.raises(Malformed, match=f"gradient/{first.name}"):
        saved.graphs.adding({step: dict(saved.graphs.packed)[step]}, wider)
    with pytest.raises(Refused, match="type that no graph has"):
        Graphs("numpy", replace(saved.graphs.dimensions, inputs=(Input("", (784,), "U99999999"),)))


def test_a_run_that_too_many_devices_have_refused_fails_with_their_reason(tmp_path):
    experiment = tiny({"selection.strategy": "round-robin", "selection.per_round": 2, "timing.quorum": 1})
    world = RealDevices(tmp_path, experiment, device(), device("numpy", broken="numpy"))
    with pytest.raises(Failed, match=r"needs 2 devices, and 1 of the 2 cannot take part\. device-1: .*numpy dies here"):
        world.start().run()
