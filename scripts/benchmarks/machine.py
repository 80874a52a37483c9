"""Describes the hardware and the software that a run measures."""

import os
import platform
from importlib import metadata
from pathlib import Path

from .harness import cores

_FEATURES = ("avx2", "avx512f", "avx512_vnni", "avx512_bf16", "amx_bf16", "asimd", "bf16")
_PACKAGES = ("jax", "flax", "orbax-checkpoint", "safetensors")
_PEERS = ("onnxruntime", "openvino", "tract", "llama-cpp-python")


def describe_machine() -> dict[str, str]:
    gibibytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    name = _processor().get("model name", platform.machine())
    versions = [f"{package} {version}" for package in _PACKAGES + _PEERS if (version := _version(package))]
    return {
        "Hardware": f"{name} ({', '.join(_features())}), {cores()} cores, {gibibytes:.0f} GiB",
        "Software": ", ".join([f"Python {platform.python_version()}", *versions]),
    }


def has_bfloat16_products() -> bool:
    return any(feature.endswith("bf16") for feature in _features())


def _features() -> list[str]:
    processor = _processor()
    present = processor.get("flags", processor.get("Features", "")).split()
    return [feature for feature in _FEATURES if feature in present]


def _processor() -> dict[str, str]:
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    return {key.strip(): value.strip() for key, _, value in lines}


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
