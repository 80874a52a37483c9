"""ResNets, on one image."""

from collections.abc import Iterator
from typing import Any

from .. import bundled, files, peer_files, peers, plain_jax, subjects
from ..harness import Options, agree, cores, race
from ..machine import has_bfloat16_products
from ..results import LEVEL, Result

IMAGE = files.noise(1, 224, 224, 3)
TARGET = {"must": 1 / 0.95, "goal": 1 / 0.7}


def _under_jax(name: str) -> dict[str, peers.Call]:
    model = subjects.pretrained(files.model_folder(name))
    return {"jax.jit": plain_jax.jitted(model), "jaxrt": subjects.running(subjects.resnet(model))}


def _resnet18(**modes: str) -> Any:
    return subjects.resnet(subjects.pretrained(files.model_folder(files.RESNET18)), **modes)


def _peers(options: Options, precision: str = "f32") -> dict[str, peers.Call]:
    path = peer_files.resnet18_onnx(options)
    channels_first = IMAGE.transpose(0, 3, 1, 2).copy()  # each is given the layout that it prefers
    onnx_runtime, openvino = peers.onnx_resnet(path), peers.openvino(path, channels_first.shape, precision)
    return {
        "ONNX Runtime f32": lambda _: onnx_runtime(channels_first),
        f"OpenVINO {precision}": lambda _: openvino(channels_first),
    }


def resnet18(options: Options) -> Iterator[Result]:
    calls = (native := _peers(options)) | _under_jax(files.RESNET18)
    agree({name: call(IMAGE) for name, call in calls.items()})
    times = race(calls, options, IMAGE)
    yield Result.of("ResNet-18, one image", times, *native, **TARGET)
    yield Result.of("ResNet-18, one image", times, "jax.jit", must=LEVEL)


def resnet18_bf16(options: Options) -> Iterator[Result]:
    calls = _peers(options, "bf16" if has_bfloat16_products() else "f32")
    calls["jaxrt"] = subjects.running(_resnet18(compute_dtype="bfloat16"))
    agree({name: call(IMAGE) for name, call in calls.items()}, 0.03)
    yield Result.of(
        "ResNet-18, one image, bf16 products", race(calls, options, IMAGE), must=LEVEL, goal=1 / 0.8
    )


def resnet18_bundle(options: Options) -> Iterator[Result]:
    calls = _peers(options)
    with bundled.written(options, _resnet18(), B=1, H=224, W=224) as path:
        calls["jaxrt"] = bundled.session(path, cores()).run
        agree({name: call(IMAGE) for name, call in calls.items()})
        yield Result.of("ResNet-18, one image, from a bundle", race(calls, options, IMAGE), **TARGET)


def resnet50(options: Options) -> Iterator[Result]:
    calls = _under_jax(files.RESNET50)
    agree({name: call(IMAGE) for name, call in calls.items()})
    yield Result.of("ResNet-50, one image", race(calls, options, IMAGE), must=LEVEL)
