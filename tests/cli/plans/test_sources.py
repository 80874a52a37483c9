import json
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxrt.cli.plans.sources import direct_config
from jaxrt.models import from_pretrained
from tests.cli.graphs import reference, write_filter, write_onnx
from tests.cli.subjects import error_of, noise, output_of, save
from tests.formats.sources.test_hub import hub  # noqa: F401
from tests.models import folders


@pytest.mark.parametrize(("name", "inputs"), [("gpt2", ["ids"]), ("bert", ["ids", "mask"])])
def test_a_model_folder_takes_its_natural_inputs(cli, tmp_path, name, inputs):
    arrays = folders.expected(name)[0][: len(inputs)]
    given, out = save(tmp_path / "in.npz", **dict(zip(inputs, arrays, strict=True))), tmp_path / "out.npy"
    output_of(cli("run", folders.SAMPLES / name, given, "-o", out))
    assert_allclose(np.load(out), from_pretrained(folders.SAMPLES / name)(*arrays), atol=1e-4)


def test_an_image_model_has_one_image_of_the_usual_size_unless_told_otherwise(cli, tmp_path):
    folder, config = folders.SAMPLES / "resnet", tmp_path / "resnet.yaml"
    config.write_text(f"model: {{pretrained: {folder}}}\nplan: {{sizes: {{H: 64}}}}")
    assert "at B=1, H=64, W=224" in output_of(cli("describe", config))
    assert "at W=32:" in output_of(
        cli("describe", folder, "--input", "images=f32[2,32,W,3]", "--size", "W=32")
    )


def test_a_gguf_file_streams_once_it_has_a_capacity(cli, tmp_path):
    path = folders.write_gguf(tmp_path / "model.gguf", *folders.sample("llama"))
    (ids,), logits = folders.expected("llama")
    files = save(tmp_path / "in.npy", ids[:1]), tmp_path / "out.npy"
    assert "capacity= is --capacity N" in error_of(cli("stream", path, *files))
    output_of(cli("stream", path, *files, "--capacity", 32))
    assert_allclose(np.load(files[1]), logits[:1], atol=1e-4)


def test_an_onnx_file_on_the_hub_takes_text_by_the_names_of_its_inputs(cli, tmp_path, hub):  # noqa: F811
    text = """encoder (int64[b,n] token_type_ids, int64[b,n] input_ids, int64[b,n] attention_mask)
        => (int64[b,n] y) {
        masked = Mul (input_ids, attention_mask)
        y = Add (masked, token_type_ids)
    }"""
    (tmp_path / "copy/onnx").mkdir(parents=True)
    path, vocabulary = (
        write_onnx(tmp_path / "copy/onnx/model.onnx", text),
        json.dumps(folders.byte_tokenizer()),
    )
    (tmp_path / "copy/tokenizer.json").write_text(vocabulary)
    shutil.copytree(tmp_path / "copy", hub.served, dirs_exist_ok=True)
    wanted = f"y: int32[1, 2] [{folders.TOKENS.index('a')} {folders.TOKENS.index('b')}]"
    for source in ("hf://owner/name/onnx/model.onnx", path):
        assert wanted in output_of(cli("run", source, "--text", "ab"))


def test_an_onnx_file_is_known_by_its_content_and_its_outputs_keep_their_names(cli, tmp_path):
    path, x = write_filter(tmp_path / "download"), noise(2, 2, 5)
    output_of(cli("run", path, save(tmp_path / "x.npy", x), "-o", tmp_path / "out.npz"))
    with np.load(tmp_path / "out.npz") as got:
        assert list(got) == ["smooth", "file"]
        for name, array in reference(path, x=x).items():
            assert_allclose(got[name], array, atol=1e-5)
    printed = output_of(cli("describe", path))
    assert "inputs: x float32[batch,2,frames]\noutputs: smooth, file\nat batch=1, " in printed


def test_only_a_name_that_cannot_be_a_mistyped_path_goes_to_the_hub(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    assert direct_config("owner/name.v1").model.pretrained == "owner/name.v1"
    assert direct_config("hf://gpt2").model.pretrained == "hf://gpt2"
    for name in ("runs/digit", "plan", "./a/b", "models/m.onnx", "models/m.gguf", "a/b/c"):
        assert f"{name}: there is no such file" in error_of(cli("describe", name))
    assert "cannot read the config" in error_of(cli("describe", "configs/m.yaml"))


def test_a_source_that_is_nearly_a_model_is_explained(cli, tmp_path):
    path = write_filter(tmp_path / "m.onnx")
    assert f"name the file, as in {path}" in error_of(cli("describe", tmp_path))
    path.write_bytes(path.read_bytes()[:100])
    assert "cut short" in error_of(cli("describe", path))
    weights = shutil.copy(folders.SAMPLES / "bert/model.safetensors", tmp_path)
    assert "has no config.json" in error_of(cli("describe", weights))
