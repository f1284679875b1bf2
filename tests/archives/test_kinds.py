"""The ready-made kind that a model's own files call for, and serving those files where they lie."""

import json

import pytest

from support.packing import pack
from v2serve.archives.errors import ArchiveError
from v2serve.archives.in_place import name_for, open_in_place
from v2serve.archives.kinds import guess_kind
from v2serve.archives.sources import Staging
from v2serve.archives.writer import Recipe
from v2serve.server.config.server_config import NamedModel
from v2serve.server.models.store import Store

ONE_SCORE = {"id2label": {"0": "LABEL_0"}}


def saved(folder, architecture=None, config=None, **files):
    """Each keyword is a JSON file."""
    folder.mkdir(parents=True, exist_ok=True)
    if architecture:
        files["config"] = {"model_type": "any", "architectures": [architecture], **(config or {})}
    for name, values in files.items():
        (folder / f"{name}.json").write_text(json.dumps(values))
    return folder


@pytest.mark.parametrize(
    ("architecture", "more", "kind"),
    [
        ("BertModel", {}, "embedding"),
        ("T5EncoderModel", {"config": {"is_encoder_decoder": True}}, "embedding"),
        ("Qwen3ForCausalLM", {"modules": []}, "embedding"),
        ("MPNetForMaskedLM", {"modules": []}, "embedding"),
        ("BertModel", {"modules": [], "config_sentence_transformers": {"model_type": "CrossEncoder"}}, "rerank"),
        ("BertForSequenceClassification", {"config": ONE_SCORE}, "rerank"),
        ("BertForSequenceClassification", {"config": {"sentence_transformers": {}, "num_labels": 3}}, "rerank"),
        ("BertForSequenceClassification", {"config": ONE_SCORE | {"problem_type": "regression"}}, "pipeline"),
        ("BertForSequenceClassification", {"config": {"id2label": {"0": "toxic"}}}, "pipeline"),
        ("BertForSequenceClassification", {}, "pipeline"),
        ("BertForTokenClassification", {}, "pipeline"),
        ("DistilBertForQuestionAnswering", {}, "pipeline"),
        ("BertForMaskedLM", {}, "pipeline"),
        ("DetrForObjectDetection", {"preprocessor_config": {"size": 1}}, "detection"),
        ("Dinov2Model", {"preprocessor_config": {"size": 1}}, "embedding"),
        ("CLIPVisionModelWithProjection", {"preprocessor_config": {"size": 1}}, "embedding"),
        ("CLIPModel", {"config": {"text_config": {}, "vision_config": {}}}, "embedding"),
        ("TimmWrapperModel", {"config": {"pretrained_cfg": {}}}, "embedding"),
        ("TimmWrapperForImageClassification", {"config": {"pretrained_cfg": {}}}, "image"),
        ("BertModel", {"modules": [], "config_sentence_transformers": {"model_type": "SparseEncoder"}}, "embedding"),
        (None, {"adapter_config": {"task_type": "FEATURE_EXTRACTION"}}, "embedding"),
        ("GPT2LMHeadModel", {}, "generation"),
        ("T5ForConditionalGeneration", {}, "generation"),
        ("MarianMTModel", {}, "generation"),
        ("ResNetForImageClassification", {}, "image"),
        ("WhisperForConditionalGeneration", {"config": {"model_type": "whisper"}}, "speech"),
    ],
)
def test_the_kind_of_a_saved_model(tmp_path, architecture, more, kind):
    assert guess_kind(saved(tmp_path, architecture, **more)).kind == kind


@pytest.mark.parametrize(
    ("architecture", "more", "words"),
    [
        ("Wav2Vec2Model", {"preprocessor_config": {"sampling_rate": 16000}}, "only Whisper"),
        ("OwlViTForObjectDetection", {"config": {"text_config": {}}}, "a OwlViTForObjectDetection: give --handler"),
        ("BertForMultipleChoice", {}, "a BertForMultipleChoice"),
        ("BertModel", {"modules": [], "config_sentence_transformers": {"model_type": "Other"}}, "a Other"),
        (None, {"adapter_config": {}}, "adapter"),
        (None, {}, "no config.json.*no weights"),
    ],
)
def test_a_model_of_no_known_kind_is_named(tmp_path, architecture, more, words):
    with pytest.raises(ArchiveError, match=words):
        guess_kind(saved(tmp_path, architecture, **more))


def test_weights_alone_are_a_module_whose_code_runs_only_when_asked(tmp_path):
    (saved(tmp_path / "m") / "net.pt").touch()

    def opened(name, **recipe):
        return open_in_place(Recipe(name="m", **{"model": f"{tmp_path}/m"} | recipe), Staging(tmp_path / name, True))

    assert opened("a").info.handler == opened("b", model=f"{tmp_path}/m/net.pt").info.handler == "module"
    (tmp_path / "m/model.py").touch()
    with pytest.raises(ArchiveError, match=r"model\.py: to have it run, give --handler module"):
        opened("c")
    assert (opened("d", handler="module").folder / "model.py").is_file()


def test_a_pipelines_settings_keep_a_detector_in_the_pipeline_handler(tmp_path):
    folder = saved(tmp_path / "m", "DetrForObjectDetection")
    (folder / "model-config.yaml").write_text("handler: {defaults: {threshold: 0.9}}")
    assert open_in_place(Recipe(name="m", model=str(folder)), Staging(tmp_path / "a", True)).info.handler == "pipeline"


def test_a_plain_folder_is_a_store_and_its_weights_are_not_copied(tmp_path, monkeypatch):
    folder = saved(tmp_path / "store/My Model", "BertModel")
    (folder / "model.safetensors").write_bytes(b"weights")
    (folder / "model-config.yaml").write_text("batchSize: '4'")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    for store in (Store(folder), Store(folder.parent)):
        (source,) = store.at_start()
        assert (source.name, store.skipped([source])) == ("My-Model", [])
    model = source.open(tmp_path / "out")
    model.tell_worker({})
    assert (model.info.handler, model.settings["batchSize"]) == ("embedding", 4)
    assert (model.folder / "model.safetensors").readlink() == folder / "model.safetensors"
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    monkeypatch.setenv("INFERENCE_SERVICE_NAME", "search")
    assert [source.name for source in Store(folder).scan()] == ["search"]


def test_beside_archives_a_plain_folder_is_loaded_only_by_name_and_takes_no_archives_name(tmp_path):
    for name in ("words", "other"):
        saved(tmp_path / name, "BertModel")
    archive = pack(tmp_path, "words", "words.py", version="0.1")
    store = Store(tmp_path)
    assert [source.path for source in store.at_start()] == [archive]
    assert [source.path for source in store.scan()] == [tmp_path / "other", archive]
    assert ["only by name" in line for line in store.skipped(store.at_start())] == [True, True]
    (named,) = store.named([NamedModel("other")])
    assert (named.name, named.open(tmp_path / "out").info.handler) == ("other", "embedding")


def test_a_plain_folder_with_a_damaged_config_fails_and_is_not_passed_over(tmp_path):
    (saved(tmp_path / "m") / "config.json").write_text("{")
    (tmp_path / "m/model.safetensors").touch()
    (source,) = Store(tmp_path / "m").scan()
    with pytest.raises(ArchiveError, match=r"config\.json is not valid JSON"):
        source.open(tmp_path / "out")


def test_a_folder_of_the_hubs_cache_is_named_after_its_model(tmp_path):
    assert name_for(tmp_path / "models--org--mini.v2/snapshots/0a1b") == "mini.v2"


def test_a_part_of_a_model_is_named_with_its_cure(tmp_path):
    def opened(name, model):
        return open_in_place(Recipe(name="m", model=str(model)), Staging(tmp_path / name, True))

    folder = saved(tmp_path / "m", "BertModel")
    (folder / "pytorch_model.bin").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ArchiveError, match="git lfs pull"):
        opened("a", folder)
    (folder / "model.safetensors").write_bytes(b"weights")
    assert opened("b", folder).info.handler == "embedding"
    with pytest.raises(ArchiveError, match=f"give its folder, {folder}"):
        opened("c", folder / "model.safetensors")


def test_pack_reads_a_models_name_as_serve_does(tmp_path, monkeypatch):
    folder, asked = saved(tmp_path / "m", "BertModel"), []
    monkeypatch.setattr(
        "v2serve.archives.hub._fetch", lambda _, name, __: asked.append(name) or (folder, ["config.json"])
    )
    Staging(tmp_path / "a").add_model("hf://org/model")
    assert asked == ["org/model"]
    with pytest.raises(ArchiveError, match="no such file"):
        Staging(tmp_path / "b").add_model("~nobody-at-all/model")
