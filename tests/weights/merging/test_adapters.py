"""PEFT's adapters, against what PEFT computes with them."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file, save_file

import jaxrt
from jaxrt import CheckpointError
from jaxrt.cli.commands.convert import convert
from jaxrt.models import Tokenizer, from_pretrained
from tests.models.folders import SAMPLES, byte_tokenizer
from tests.weights.flax_twins import linear, make

FLIPPED = {"flipped": "flax"}
WEIGHTS = "adapter_model.safetensors"


class Net(nnx.Module):
    def __init__(self, **layers):
        self.table, self.conv = make(nnx.Embed, 4, 4), make(nnx.Conv, 4, 4, (3,))
        for name in ("first", "second", "flipped", "last"):
            setattr(self, name, layers.get(name) or linear())

    def __call__(self, ids):
        return self.last(self.flipped(self.second(nnx.tanh(self.first(self.conv(self.table(ids)))))))


class Scaled(nnx.LoRALinear):
    scaling = 5 / 4

    def __call__(self, x):
        return nnx.Linear.__call__(self, x) + self.scaling * self.lora(x)


class Summed(nnx.LoRALinear):
    def __call__(self, x):
        return nnx.Linear.__call__(self, x) + self.lora(x)


def with_lora(kind=nnx.LoRALinear, rank=4):
    return Net(first=make(kind, 4, 4, lora_rank=4), second=make(kind, 4, 4, lora_rank=rank))


@pytest.fixture(scope="module")
def peft(tmp_path_factory):
    folder = tmp_path_factory.mktemp("peft")
    shutil.unpack_archive((Path(__file__).parents[1] / "samples") / "peft.zip", folder)
    return folder


@pytest.fixture
def edited(peft, tmp_path):
    """A copy of an adapter with other options, and with the files of `base` beside it."""

    def edit(name, base=None, **options):
        folder = shutil.copytree(peft / name, tmp_path / name)
        config = json.loads((folder / "adapter_config.json").read_text())
        (folder / "adapter_config.json").write_text(json.dumps(config | options))
        for file in ("config.json", "model.safetensors") if base else ():
            shutil.copy(SAMPLES / base / file, folder)
        return folder

    return edit


def check(model, folder):
    outputs = jax.jit(lambda model, ids: model(ids))(model, np.load(folder / "expected/ids.npy"))
    assert_allclose(outputs, np.load(folder / "expected/outputs.npy"), atol=2e-5)


def load(peft, adapter, like, **options):
    return jaxrt.load([peft / "net.pt", adapter], like, **{"layout": FLIPPED} | options)


@pytest.mark.parametrize(
    "name", ["plain", "rslora", "patterns", "trained_whole", "dora", "lora_bias", "every_kind", "in_out"]
)
def test_an_adapter_is_merged_into_a_model_without_leaves_for_it(peft, name):
    check(load(peft, peft / name, Net()), peft / name)


@pytest.mark.parametrize("name", ["plain", "rslora", "patterns", "trained_whole"])
def test_loralinear_gets_the_scale_in_its_second_matrix(peft, name):
    like = with_lora(rank=2 if name == "patterns" else 4)
    check(load(peft, peft / name, like), peft / name)
    base = jaxrt.load(peft / "net.pt", like, keep="lora", layout=FLIPPED)
    check(jaxrt.load(peft / name / WEIGHTS, base, keep="^(?!.*lora)"), peft / name)


@pytest.mark.parametrize("layer", [linear, lambda: make(nnx.LoRALinear, 4, 4, lora_rank=4)])
def test_fan_in_fan_out_gives_the_layout_of_a_square_weight(peft, layer):
    check(load(peft, peft / "in_out", Net(flipped=layer()), layout="auto"), peft / "in_out")


def test_a_scale_survives_any_rename(peft):
    like = Net(**{name: make(nnx.LoRA, 4, 4, 4, base_module=linear()) for name in ("first", "second")})
    rename = {r"lora_A\.weight": "lora_a", r"lora_B\.weight": "lora_b"}
    check(load(peft, peft / "plain", like, rename=rename), peft / "plain")

    def function(tensors):
        return {name.replace("lora_B.weight", "lora_b"): raw for name, raw in tensors.items()}

    check(load(peft, peft / "plain", like, rename=function), peft / "plain")


def test_a_scale_is_not_applied_twice(peft):
    with pytest.warns(UserWarning, match="left to the model"):
        check(load(peft, peft / "plain", with_lora(Scaled)), peft / "plain")
    with pytest.warns(UserWarning, match="left to the function"):
        layout = FLIPPED | {"lora_B": lambda b: b.T * 5 / 4}
        check(load(peft, peft / "plain", with_lora(), layout=layout), peft / "plain")
    with pytest.warns(UserWarning, match="must not apply it again"):
        check(load(peft, peft / "plain", with_lora(Summed)), peft / "plain")


@pytest.mark.parametrize("like", [Net, with_lora])
def test_the_state_dict_of_a_whole_peft_model_loads_beside_its_config(peft, edited, like):
    folder = edited("trained_whole")
    shutil.copy(peft / "whole.pt", folder / "pytorch_model.bin")
    check(jaxrt.load(folder, like(), layout=FLIPPED), folder)


def test_without_a_config_the_scale_is_not_guessed_in_silence(peft):
    with pytest.warns(UserWarning, match="taken for 1"):
        jaxrt.load(peft / "whole.pt", with_lora())
    with pytest.raises(CheckpointError, match="only with its scale") as error:
        jaxrt.load(peft / "whole.pt", Net())
    assert "ignore=" not in str(error.value)


def test_ignore_leaves_an_adapter_out(peft):
    model = load(peft, peft / "plain", Net(), ignore="lora_")
    assert_array_equal(model.first.kernel[...], jaxrt.load(peft / "net.pt", Net()).first.kernel[...])


def test_an_adapter_alone_asks_for_its_model(peft):
    with pytest.raises(CheckpointError, match="no weight to merge it into"):
        jaxrt.load(peft / "plain", Net(), keep=".")


@pytest.mark.parametrize("like", [Net, with_lora])
@pytest.mark.parametrize(
    "options",
    [
        {"init_lora_weights": "pissa"},
        {"alora_invocation_tokens": [0]},
        {"layer_replication": [[0, 1]]},
        {"kasa_config": {}},
        {"unheard_of": 0},
        {"use_dora": True},
        {"lora_bias": True},
        {"lora_alpha": None},
        {"alpha_pattern": {"(": 1}},
        {"exclude_modules": ["first"]},
        {"target_modules": "sec.*"},
    ],
    ids=str,
)
def test_an_option_that_is_not_applied_is_refused(peft, edited, like, options):
    with pytest.raises(CheckpointError, match=next(iter(options))) as error:
        load(peft, edited("plain", **options), like())
    assert "ignore=" not in str(error.value)


def test_a_slip_in_an_edited_config_is_named_with_its_line(peft, edited):
    (folder := edited("plain")).joinpath("adapter_config.json").write_text('{\n"r": 4,}')
    with pytest.raises(CheckpointError, match=r"adapter_config\.json: it is not valid JSON: .*line 2"):
        load(peft, folder, Net())


def test_the_config_of_another_library_is_not_passed_over(tmp_path):
    like = nnx.Dict(fc=make(nnx.LoRA, 4, 2, 4))
    jaxrt.save(tmp_path / "adapters.safetensors", like)
    (tmp_path / "adapter_config.json").write_text(json.dumps({"lora_parameters": {"scale": 20}}))
    with pytest.raises(CheckpointError, match="lora_parameters"):
        jaxrt.load(tmp_path, like)


def test_a_config_with_another_rank_is_refused(peft, edited):
    with pytest.raises(CheckpointError, match="the rank 2, where the tensors have 4"):
        jaxrt.load(edited("plain", r=2), with_lora(), keep="^(?!.*lora)")


def test_what_is_not_plain_lora_is_refused(peft):
    with pytest.raises(CheckpointError, match=r"peft_type = 'IA3'.*merge_and_unload"):
        load(peft, peft / "ia3", Net())
    with pytest.raises(CheckpointError, match="peft_type = 'IA3'"):
        jaxrt.load(peft / "ia3", Net(), keep=".")
    with pytest.raises(CheckpointError, match=r"use_dora, which nnx\.LoRA does not compute"):
        load(peft, peft / "dora", with_lora())
    with pytest.raises(CheckpointError, match="several adapters"):
        jaxrt.load([peft / "net.pt", peft / "plain", peft / "in_out"], Net())


@pytest.mark.parametrize("suffix", [".safetensors", ".npz", ".gguf", ""])
def test_a_converted_adapter_keeps_its_config(peft, tmp_path, suffix):
    target = tmp_path / f"converted{suffix}"
    convert(str(peft / "rslora"), str(target))
    base = jaxrt.load(peft / "net.pt", with_lora(), keep="lora", layout=FLIPPED)
    check(jaxrt.load(target, base, keep="^(?!.*lora)"), peft / "rslora")


@pytest.fixture
def both(peft, edited):
    """A folder with the model and an adapter."""

    def folder(name):
        path = edited(name)
        convert(str(peft / "net.pt"), str(path / "model.safetensors"))
        return path

    return folder


@pytest.mark.parametrize("name", ["patterns", "trained_whole", "dora"])
def test_a_model_and_its_adapter_convert_together_or_the_model_alone(peft, both, tmp_path, name):
    folder, target = both(name), tmp_path / "converted.npz"
    convert(str(folder), str(target), rename=["conv=filter", "filter=conv"])
    check(jaxrt.load(target, Net(), layout=FLIPPED), folder)
    convert(str(folder), str(target), drop=["^base_model"])
    alone, base = (jaxrt.load(path, Net(), layout=FLIPPED) for path in (target, peft / "net.pt"))
    jax.tree.map(assert_array_equal, alone, base)


def test_an_adapter_converts_without_its_prefix(peft, tmp_path):
    convert(str(peft / "patterns"), str(target := tmp_path / "bare.safetensors"), prefix="base_model.model")
    check(load(peft, target, Net()), peft / "patterns")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("plain", {"prefix": "first"}, "--prefix would leave it out"),
        ("plain", {"rename": ["^first=one"]}, "adapts 'first.weight', and would not"),
        ("plain", {"rename": ["first=one"]}, "adapts 'first.weight', and would not"),
        ("plain", {"rename": ["lora_B=up"]}, "has the scale"),
        ("patterns", {"rename": ["first=x", "second=first", "x=second"]}, "has the scale"),
        ("trained_whole", {"rename": ["^last=end"]}, "gives way to the adapter's copy"),
    ],
)
def test_a_conversion_that_changes_what_an_adapter_does_is_refused(both, tmp_path, name, options, message):
    with pytest.raises(CheckpointError, match=message):
        convert(str(both(name)), str(tmp_path / "converted.npz"), **options)
    assert not (tmp_path / "converted.npz").exists()


def test_an_adapted_embedding_warns_where_a_head_may_be_tied_to_it(peft, edited):
    with pytest.warns(UserWarning, match="table.embedding: the adapter changes this embedding"):
        load(peft, edited("every_kind", task_type="CAUSAL_LM"), Net())


@pytest.mark.parametrize(
    "name",
    [
        "llama-some",
        "llama-whole",
        "qwen3-linear",
        "qwen3-embedding",
        "qwen3-head",
        "qwen3-both",
        "qwen3-new-embedding",
        "qwen3-new-both",
        "gpt2-mixed",
    ],
)
@pytest.mark.slow
def test_from_pretrained_applies_an_adapter_beside_the_model(edited, name):
    folder = edited(name, base=name.partition("-")[0])
    check(from_pretrained(folder), folder)


def test_tensors_for_a_layer_that_the_config_leaves_out_are_refused(edited):
    with pytest.raises(CheckpointError, match="layers_to_transform"):
        from_pretrained(edited("llama-some", base="llama", layers_to_transform=0))


def test_from_pretrained_goes_by_the_layer_and_not_by_fan_in_fan_out(edited):
    folder = edited("qwen3-linear", base="qwen3", fan_in_fan_out=True)
    check(from_pretrained(folder), folder)


def test_an_adapter_fits_a_model_that_was_saved_without_its_outer_level(edited):
    folder = edited("gpt2-mixed", base="gpt2")
    tensors = load_file(folder / "model.safetensors")
    save_file({n.removeprefix("transformer."): t for n, t in tensors.items()}, folder / "model.safetensors")
    check(from_pretrained(folder), folder)


def test_an_adapter_alone_brings_the_model_and_tokenizer_that_it_names(edited, tmp_path):
    base = shutil.copytree(SAMPLES / "llama", tmp_path / "base")
    (base / "tokenizer.json").write_text(json.dumps(byte_tokenizer()))
    folder = edited("llama-some", base_model_name_or_path=str(base))
    check(from_pretrained(folder), folder)
    assert list(Tokenizer.from_pretrained(folder).encode("hi")) == list(
        Tokenizer.from_pretrained(base).encode("hi")
    )
    shutil.rmtree(base)
    with pytest.raises(CheckpointError, match="Set base_model_name_or_path"):
        from_pretrained(folder)


def test_a_config_without_its_adapter_is_refused_and_the_models_own_file_is_not(edited):
    folder = edited("llama-some", base="llama")
    (folder / WEIGHTS).unlink()
    with pytest.raises(CheckpointError, match=f"no {WEIGHTS}"):
        from_pretrained(folder)
    ours, theirs = from_pretrained(folder / "model.safetensors"), from_pretrained(SAMPLES / "llama")
    jax.tree.map(assert_array_equal, ours, theirs)
