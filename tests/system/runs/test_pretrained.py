"""Pretrained models, tokenizers and saved data sets. They share a file, since the libraries are slow to import."""

import importlib.util
import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch import nn

import lowtide
from lowtide.config.experiment_file import load_experiment
from lowtide_coordinator.config.resolved import prepare
from lowtide_core import hub
from lowtide_core.data.location import DataLocation
from lowtide_core.data.settings import Data
from lowtide_core.errors import Refused
from lowtide_core.learning.backends.torch.pretrained.loading import build_pretrained
from lowtide_core.learning.backends.torch.pretrained.lora import adapt
from lowtide_core.learning.backends.torch.pretrained.module import computed_share
from lowtide_core.learning.settings import LocalFiles, Model
from lowtide_core.runtime.policy import POLICIES
from tests.support import run_tiny, tiny
from tests.support.learning.pretrained import save_model

datasets, peft, transformers = map(pytest.importorskip, ("datasets", "peft", "transformers"))

SETTINGS = {"rounds": 2, "fleet.devices": 2, "data.samples_per_device": 8, "data.max_length": 6}
SETTINGS |= {"training.optimizer": "adam", "training.learning_rate": 0.02, "training.batch_size": 4}
TEXTS = ["sun and wind", "coal", "rainy or sunny or windy and sun", "gas or oil"] * 4
TOPICS = datasets.ClassLabel(names=["renewable", "fossil", "nuclear"])  # not in alphabetical order


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {kind: save_model(tmp_path_factory.mktemp(kind), kind) for kind in ("decoder", "encoder", "vision")}


def saved(folder, columns, **features):
    rows = datasets.Dataset.from_dict(columns)
    for name, feature in features.items():
        rows = rows.cast_column(name, feature)
    datasets.DatasetDict(train=rows, test=rows.select(range(4))).save_to_disk(folder)
    return folder


@pytest.fixture(scope="module")
def topics(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("topics"), {"text": TEXTS, "label": [0, 1] * 8}, label=TOPICS)


def settings_for(model, data, more=None):
    return SETTINGS | {"model.name": f"hf:{model}", "data.dataset": str(data)} | (more or {})


def reloaded(folder, head):
    if not (folder / "adapter_config.json").exists():
        return getattr(transformers, f"AutoModelFor{head}").from_pretrained(folder)
    config = transformers.AutoConfig.from_pretrained(folder)
    auto = getattr(peft, f"AutoPeftModelFor{head}")
    return auto.from_pretrained(folder, id2label=config.id2label, pad_token_id=config.pad_token_id)


def loss_of(model, **batch):
    with torch.no_grad():
        return float(model.eval()(**batch).loss)


def test_lora_on_a_language_model_saves_only_adapters_that_give_the_runs_perplexity(tmp_path, models, capfd):
    (tmp_path / "text").mkdir()
    (tmp_path / "text/train.txt").write_text("sun and wind " * 40)
    (tmp_path / "text/test.txt").write_text("sun and wind sun and")
    capfd.readouterr()
    more = {"model.lora": {"r": 2}, "training.metrics": ["perplexity"]}
    summary = run_tiny(tmp_path / "run", settings_for(models["decoder"], tmp_path / "text", more))
    assert capfd.readouterr() == ("", "")

    folder, ids = tmp_path / "run/pretrained", torch.tensor([[3, 10, 4, 3, 10, 2]])
    tuned = loss_of(peft.AutoPeftModelForCausalLM.from_pretrained(folder), input_ids=ids, labels=ids)
    before = loss_of(transformers.AutoModelForCausalLM.from_pretrained(models["decoder"]), input_ids=ids, labels=ids)
    assert summary.metrics["perplexity"] == pytest.approx(math.exp(tuned), rel=1e-4)
    assert tuned < before
    assert loss_of(lowtide.read(tmp_path / "run").model(), input_ids=ids, labels=ids) == pytest.approx(tuned)
    adapter = 2 * (16 + 3 * 16)  # on the one layer that makes queries, keys and values
    for file in (*folder.glob("*.safetensors"), tmp_path / "run/model.safetensors"):
        assert sum(tensor.size for tensor in safetensors.numpy.load_file(file).values()) == adapter


@pytest.mark.parametrize(("kind", "lora"), [("encoder", {}), ("encoder", {"r": 2}), ("decoder", {"r": 2})])
def test_a_classifier_loads_back_with_its_labels_and_gives_the_runs_loss(tmp_path, models, topics, kind, lora):
    summary = run_tiny(tmp_path, settings_for(models[kind], topics, {"model.lora": lora}))
    model = reloaded(tmp_path / "pretrained", "SequenceClassification")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "pretrained")
    batch = tokenizer(TEXTS[:4], padding=True, truncation=True, return_tensors="pt")
    assert summary.metrics["loss"] == pytest.approx(
        loss_of(model, **batch, labels=torch.tensor([0, 1, 0, 1])), rel=1e-4
    )
    assert model.config.id2label == {0: "renewable", 1: "fossil", 2: "nuclear"}


def test_a_regression_loads_back_in_the_users_unit(tmp_path, models):
    data = saved(tmp_path / "data", {"text": TEXTS, "label": [1.5, 8.25, 2.0, 7.0] * 4})
    summary = run_tiny(tmp_path / "run", settings_for(models["encoder"], data, {"training.metrics": ["mse"]}))
    batch = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/pretrained")(
        TEXTS[:4], padding=True, truncation=True, return_tensors="pt"
    )
    model = reloaded(tmp_path / "run/pretrained", "SequenceClassification")
    mse = loss_of(model, **batch, labels=torch.tensor([1.5, 8.25, 2.0, 7.0]))
    assert summary.metrics["mse"] == pytest.approx(mse, rel=1e-4)


def test_a_words_tag_goes_to_its_first_token(tmp_path, models):
    tags = datasets.Sequence(datasets.ClassLabel(names=["O", "FUEL"]))
    data = saved(
        tmp_path / "data", {"tokens": [["oily", "or", "gas"]] * 16, "ner_tags": [[1, 0, 1]] * 16}, ner_tags=tags
    )
    summary = run_tiny(tmp_path / "run", settings_for(models["encoder"], data, {"model.lora": {"r": 2}}))
    model = reloaded(tmp_path / "run/pretrained", "TokenClassification")
    loss = loss_of(model, input_ids=torch.tensor([[8, 9, 11, 7]]), labels=torch.tensor([[1, -100, 0, 1]]))
    assert (summary.metrics["loss"], model.config.id2label) == (pytest.approx(loss, rel=1e-4), {0: "O", 1: "FUEL"})


def test_images_are_prepared_as_the_saved_image_processor_does(tmp_path, models):
    from PIL import Image

    images = [Image.fromarray(each) for each in np.random.default_rng(0).integers(256, size=(16, 8, 8, 3), dtype="u1")]
    data = saved(tmp_path / "data", {"image": images, "label": [0, 1] * 8}, label=TOPICS)
    summary = run_tiny(tmp_path / "run", settings_for(models["vision"], data))
    batch = transformers.AutoImageProcessor.from_pretrained(tmp_path / "run/pretrained")(
        images[:4], return_tensors="pt"
    )
    loss = loss_of(
        reloaded(tmp_path / "run/pretrained", "ImageClassification"), **batch, labels=torch.tensor([0, 1, 0, 1])
    )
    assert summary.metrics["loss"] == pytest.approx(loss, rel=1e-4)


def test_a_live_run_equals_its_replay_and_loads_the_base_once(tmp_path, models, topics, monkeypatch):
    settings, loads = settings_for(models["encoder"], topics, {"model.lora": {"r": 2}}), []
    auto = transformers.AutoModelForSequenceClassification
    monkeypatch.setattr(
        auto, "from_pretrained", lambda *a, load=auto.from_pretrained, **k: loads.append(1) or load(*a, **k)
    )
    live = run_tiny(tmp_path / "live", settings, "run")
    assert len(loads) == 1
    assert live.model_sha256 == run_tiny(tmp_path / "replay", settings).model_sha256


def test_a_device_is_told_its_model_by_its_owner(tmp_path, models, topics):
    settings = settings_for(models["encoder"], topics, {"model.lora": {"r": 2}})
    coordinator = prepare(tiny(settings), POLICIES["testbed"]).workload
    sent = coordinator.config.for_devices()
    assert str(models["encoder"]) not in repr(sent)

    def device(model):
        config = sent.with_local_files(LocalFiles(model=str(model), data=str(topics)))
        return type(coordinator)(config, coordinator.spec)

    same = device(shutil.copytree(models["encoder"], tmp_path / "copy"))
    same.check_own_copy()
    assert same.prepare(0) == 8
    with pytest.raises(Refused, match="frozen values"):
        device(save_model(tmp_path / "other", "encoder", seed=1)).check_own_copy()


def test_a_device_does_not_read_its_text_with_another_tokenizer_than_the_runs(models, topics):
    more = {"data.tokenizer": f"hf:{models['decoder']}"}
    sent = tiny(settings_for(models["encoder"], topics, more)).task_config.for_devices()
    own = LocalFiles(model=str(models["encoder"]))
    with pytest.raises(Refused, match="--tokenizer"):
        DataLocation(str(topics)).open(sent.with_local_files(own).data)
    assert sent.with_local_files(replace(own, tokenizer="hf:theirs")).data.tokenizer == "hf:theirs"


def test_a_device_with_no_copy_of_a_pretrained_model_does_not_read_its_text_as_bytes(models, topics):
    coordinator = prepare(tiny(settings_for(models["encoder"], topics, {})), POLICIES["testbed"]).workload
    with pytest.raises(Refused, match="--tokenizer"):
        DataLocation(str(topics)).open(
            coordinator.config.for_devices().with_local_files(LocalFiles(), coordinator.spec).data
        )


def test_a_longer_max_length_adds_no_work_where_no_text_reaches_it(models, topics):
    def counted(length):
        experiment = tiny(settings_for(models["encoder"], topics, {"data.max_length": length}))
        return prepare(experiment, POLICIES["replay"]).workload.spec.step.sample_macs

    assert counted(16) == pytest.approx(counted(12), rel=0.1)


def test_padding_that_a_batch_shares_is_neither_computed_nor_counted(models):
    module, widths = build_pretrained(Model(str(models["encoder"])), "tokens", 2).eval(), []
    batch = {"input_ids": torch.tensor([[3, 4, 0, 0], [5, 0, 0, 0]])}
    batch["attention_mask"] = (batch["input_ids"] > 0).long()
    whole = module.model(**batch).logits
    module.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: widths.append(ids[0].shape[1]))
    scores = module(batch)
    assert (widths, scores.shape) == ([2], whole.shape)
    assert torch.allclose(scores[:, :2], whole[:, :2], atol=1e-6)
    # Of the four batches of two, one is 1 token wide and three are 2 wide.
    assert computed_share(batch["attention_mask"].numpy(), 2) == (1 + 3 * 2) / 4 / 4


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"args": {"trust_remote_code": True}}, "cannot set trust_remote_code"),
        ({"args": {"use_safetensors": False}}, "cannot set use_safetensors"),
        ({"args": {"cache_dir": "elsewhere"}}, "cannot set cache_dir"),
        ({"args": {"attn_implementation": "someone/kernel"}}, "one of eager, sdpa"),
        ({"args": {"revision": "../other"}}, "a branch, tag or commit"),
        ({"args": {"hidden_dropout": 0.1}}, "Did you mean 'hidden_dropout_prob'"),
        ({"args": {"num_hidden_layers": 2}}, "would be random"),
        ({"lora": {"megatron_core": "os"}}, "does not take 'megatron_core'"),
        ({"lora": {"init_lora_weights": "pissa"}}, "change the frozen base"),
        ({"lora": {"target_modules": ["nothing"]}}, "model.lora does not fit the model"),
    ],
)
def test_settings_that_could_run_code_or_do_not_fit_are_refused(models, settings, cause):
    with pytest.raises(Refused, match=cause):
        build_pretrained(Model(str(models["encoder"]), **settings), "classification", 2)


def test_models_that_cannot_be_used_are_refused(tmp_path, models, monkeypatch):
    with pytest.raises(Refused, match="not a causal language model"):  # it would read the answer off its input
        build_pretrained(Model(str(models["encoder"])), "tokens", 12)
    shutil.copy(models["encoder"] / "config.json", tmp_path)
    torch.save({}, tmp_path / "pytorch_model.bin")
    with pytest.raises(Refused, match="safetensors"):
        build_pretrained(Model(str(tmp_path)), "classification", 2)
    (tmp_path / "a.txt").write_text("sun")
    with pytest.raises(Refused, match="no vocabulary"):
        DataLocation(str(tmp_path / "a.txt")).open(Data(tokenizer=str(tmp_path)))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(Refused, match=r"hf:nobody/nothing cannot be loaded.*Check its name and the network"):
        build_pretrained(Model("hf:nobody/nothing"), "classification", 2)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(Refused, match=r"pip install 'lowtide\[hf\]'"):
        hub.load("hf:nobody/nothing", "model", print)


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("hf:base", "{}/base"),
        ("./base", "{}/base"),
        ("hf:gpt2", "hf:gpt2"),
        ("owner/name", "hf:owner/name"),
        ("mlp", "mlp"),
    ],
)
def test_a_folder_is_found_beside_the_experiment(tmp_path, name, meant):
    (tmp_path / "base").mkdir()
    (tmp_path / "experiment.toml").write_text(f'model.name = "{name}"')
    assert load_experiment(tmp_path / "experiment.toml", {}).model.name == meant.format(tmp_path)


def test_adapters_on_a_users_transformer_count_in_evaluation_too():
    layer = adapt(nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True), {"r": 2, "init_lora_weights": False})
    assert sum(p.numel() for p in layer.parameters() if p.requires_grad) == 2 * 2 * (8 + 8)
    inputs = torch.ones(1, 3, 8).cumsum(2)
    training = layer(inputs)
    with torch.no_grad():
        assert torch.allclose(layer.eval()(inputs), training, atol=1e-5)


def test_token_ids_whose_labels_equal_them_are_shifted(tmp_path):
    rows = [[5, 6, 7], [8, 9]] * 2
    data = saved(tmp_path, {"input_ids": rows, "labels": rows})
    examples = DataLocation(str(data)).open(Data(max_length=4)).train[:2]
    assert examples.labels.tolist() == [[6, 7, -100, -100], [9, -100, -100, -100]]
    assert examples.inputs["attention_mask"].tolist() == [[1, 1, 1, 0], [1, 1, 0, 0]]


def test_parquet_files_as_the_hub_has_them_with_a_test_set_that_hides_its_labels(tmp_path):
    (tmp_path / "data").mkdir()
    for split, labels in {"train": [1, -1, 0], "validation": [1, 1, 0], "test": [-1, -1, -1]}.items():
        rows = datasets.Dataset.from_dict({"x": [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]], "label": labels})
        rows.cast_column("label", TOPICS).to_parquet(tmp_path / f"data/{split}-00000-of-00001.parquet")
    dataset = DataLocation(str(tmp_path)).open(Data())
    assert (dataset.train.inputs.tolist(), dataset.train.labels.tolist()) == ([[1, 2], [5, 6]], [1, 0])
    assert (dataset.test.labels.tolist(), dataset.names) == ([1, 1, 0], ("renewable", "fossil", "nuclear"))


def test_a_users_own_peft_model_is_not_built_again_for_each_training(tmp_path, models, capsys):
    (tmp_path / "a.txt").write_text("sun and wind " * 50)
    (tmp_path / "model.py").write_text(
        "import peft, transformers\n"
        "def build():\n"
        "    print('built')\n"
        f"    base = transformers.AutoModelForCausalLM.from_pretrained({str(models['decoder'])!r})\n"
        "    return peft.get_peft_model(base, peft.LoraConfig(r=2, fan_in_fan_out=True))"
    )
    more = {"model.name": f"{tmp_path}/model.py", "data.tokenizer": f"hf:{models['decoder']}"}
    run_tiny(tmp_path / "run", settings_for("", tmp_path / "a.txt", more))
    assert capsys.readouterr().out.count("built") == 1


def test_a_column_gives_each_device_its_rows(tmp_path):
    columns = {"x": [[float(row)] * 2 for row in range(4)], "label": [0, 1, 0, 1], "writer": ["w10", "w2", "w2", "w10"]}
    data = Data(device_column="writer", partition="local")
    own = [DataLocation(str(saved(tmp_path / str(index), columns)), device=index).open(data) for index in (0, 1)]
    assert [each.train.inputs[:, 0].tolist() for each in own] == [[1, 2], [0, 3]]


def test_a_vocabulary_that_is_scored_in_blocks_gives_the_whole_ones_scores_and_gradients(models, monkeypatch):
    monkeypatch.setattr("lowtide_core.learning.backends.torch.pretrained.module._BLOCK_TOKENS", 7)
    stock, ids = transformers.AutoModelForCausalLM.from_pretrained(models["decoder"]), torch.tensor([[3, 1, 4, 1, 5]])
    ours = build_pretrained(Model(f"hf:{models['decoder']}"), "tokens", stock.config.vocab_size).eval()
    scores = ours(ids), stock(ids).logits
    for each in scores:
        each.square().sum().backward()
    torch.testing.assert_close(*scores)
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (ours, stock)), atol=1e-4, rtol=1e-4)
