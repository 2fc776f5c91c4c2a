"""The file format: a safetensors file whose metadata holds the graph and its interface as JSON. See docs/export.md."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import fx

from jitnb import __version__, saving
from jitnb.autograd.encoding import Json, decode_graph, encode_graph, require
from jitnb.exporting.encoding import decode_interface, encode_interface
from jitnb.exporting.signature import STATE_KINDS, Demands, Input, Interface

FORMAT, VERSION = "jitnb.program", 2
LARGEST_HEADER = 64 << 20  # bytes; about 200,000 operators


def save(
    path: str | os.PathLike[str], graph: fx.Graph, interface: Interface, state: Mapping[str, torch.Tensor]
) -> None:
    # Raw bytes in memory order, which keeps every dtype and layout, whatever safetensors itself knows.
    orders = {name: tensor.dim_order() for name, tensor in state.items()}
    blobs = {name: _bytes_of(tensor.permute(orders[name])) for name, tensor in state.items()}
    layouts = {name: {"order": orders[name], "crc32": _checksum(blob)} for name, blob in blobs.items()}
    text = json.dumps({"interface": encode_interface(interface), "graph": encode_graph(graph), "state": layouts})
    require(
        len(text) < LARGEST_HEADER * 0.8, f"the graph takes {len(text):,} bytes, which is more than a file can hold"
    )
    metadata = {"format": FORMAT, "version": str(VERSION), "crc32": str(zlib.crc32(text.encode())), "program": text}
    metadata["written_by"] = f"jitnb {__version__}, torch {torch.__version__}"
    with saving.replacing(path) as draft:
        safetensors.torch.save_file(blobs, draft, metadata)


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous().view(-1)
    return flat.view(torch.uint8) if flat.numel() else torch.empty(0, dtype=torch.uint8)


def _checksum(blob: torch.Tensor) -> int:
    return zlib.crc32(blob.numpy().data)


@contextlib.contextmanager
def refusing(path: str | os.PathLike[str]) -> Iterator[None]:
    """Whatever is wrong with what the file holds becomes one `ValueError`."""
    try:
        yield
    except (OSError, MemoryError):
        raise
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from None
    except Exception as error:
        raise ValueError(f"cannot load {path}: it is cut short or damaged ({error!r:.200})") from None


def load(path: str | os.PathLike[str]) -> tuple[fx.Graph, Interface, dict[str, torch.Tensor]]:
    path = os.path.expanduser(path)
    with open(path, "rb") as start:
        length, brace = int.from_bytes(start.read(8), "little"), start.read(1)
    require(brace == b"{", "it is not a program saved by jitnb")
    require(length <= LARGEST_HEADER, f"its header takes {length:,} bytes, over {LARGEST_HEADER:,}")
    with safetensors.safe_open(path, "pt") as file:
        data = _contents(file.metadata() or {})
        interface = decode_interface(data["interface"])
        graph = decode_graph(data["graph"], [spec.name for spec in interface.signature.inputs])
        is_matched = len(data["graph"]["returns"]) == len(interface.signature.outputs)
        require(is_matched, "the graph and the signature differ in their outputs")
        specs = [spec for spec in interface.signature.inputs if spec.kind in STATE_KINDS]
        return graph, interface, {s.name: _tensor(file.get_tensor(s.name), s, data["state"][s.name]) for s in specs}


def _contents(metadata: Mapping[str, str]) -> Any:
    require(metadata.get("format") == FORMAT, "it is a safetensors file, but not a program saved by jitnb")
    version = metadata["version"]
    is_newer = version.isdecimal() and int(version) > VERSION
    require(not is_newer, f"it has format version {version}, and this jitnb reads up to {VERSION}. Upgrade jitnb")
    is_whole = version in ("1", "2") and str(zlib.crc32(metadata["program"].encode())) == metadata["crc32"]
    require(is_whole, "its graph is damaged")
    data = json.loads(metadata["program"])
    if version == "1":  # which recorded no demands
        data["interface"].setdefault("demands", dataclasses.asdict(Demands()))
    return data


def _tensor(blob: torch.Tensor, spec: Input, layout: Json) -> torch.Tensor:
    require(blob.dtype == torch.uint8 and _checksum(blob) == layout["crc32"], f"the data of {spec.name} is damaged")
    is_on_gpu = spec.device is not None and spec.device.type == "cuda"
    require(not is_on_gpu or torch.cuda.is_available(), f"{spec.name} is on a GPU, and there is none here")
    order = layout["order"]
    require(sorted(order) == list(range(len(spec.shape))) and -1 not in spec.shape, f"{spec.name} has a bad layout")
    flat = blob.clone().view(spec.dtype) if blob.numel() else torch.empty(0, dtype=spec.dtype)
    in_memory_order = flat.view([spec.shape[dim] for dim in order]).to(spec.device)
    return in_memory_order.permute(sorted(range(len(order)), key=order.__getitem__))
