"""Building, loading, taking apart and saving the networks of each library.

The libraries never open a model's files themselves, so none can run code or a pickle from there.
"""

import inspect
import typing
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, ClassVar

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from raysegda.errors import InputError, suggestion
from raysegda.models.weights import Tensors, load_exactly, unshared
from raysegda.storage.files import MODEL_FILE

Json = dict[str, Any]


@dataclass(frozen=True)
class Pieces:
    """A network as classifier(decoder(encode(encoder, images))), which exposes its features."""

    encoder: nn.Module
    encode: Callable[[Any, Tensor], Sequence[Tensor]]
    decoder: nn.Module
    classifier: nn.Module
    upsamples: bool = False  # its logits to the size of the images


class Library:
    package: ClassVar[str] = ""  # on PyPI
    extra: ClassVar[str] = ""  # of raysegda

    def __init__(self, config: Json) -> None:
        self.config = config

    @property
    def name(self) -> str:
        """Stands as `model.encoder`."""
        raise NotImplementedError

    def build(self) -> Any:
        """With random weights. It gives logits."""
        raise NotImplementedError

    def load(self, tensors: Tensors, origin: object) -> Any:
        network = self.build()
        load_exactly(network, _below_prefix(tensors, list(network.state_dict()), origin), origin)
        return network

    def pieces(self, network: Any) -> Pieces | None:
        """`network` may not be called afterwards."""
        return None

    def save(self, network: Any, classes: list[str], folder: Path) -> None:
        save_file(unshared(network.state_dict()), folder / MODEL_FILE)

    def release(self) -> str:
        """The installed one. The library is not imported, which takes seconds."""
        try:
            return version(self.package) if self.package else ""
        except PackageNotFoundError as error:
            raise InputError(
                f"This model needs {self.package}. In raysegda's folder: "
                f"pip install '.[{self.extra}]'"
            ) from error

    def _imported(self) -> Any:
        self.release()
        return import_module(self.package.replace("-", "_"))


class Transformers(Library):
    package = extra = "transformers"

    @property
    def name(self) -> str:
        return f"transformers/{self.config['model_type']}"

    def _kind_and_config(self) -> tuple[Any, Any]:
        library, kind = self._imported(), str(self.config["model_type"])
        known = library.models.auto.modeling_auto.MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING_NAMES
        if kind not in known:
            raise InputError(
                f"It is a {kind} model. Of transformers' models, only those for semantic "
                f"segmentation are taken, and no code that comes with a model: {', '.join(known)}."
            )
        if self.config.get("quantization_config"):
            raise InputError("It is quantised, and cannot be trained. Give the original model.")
        config = library.CONFIG_MAPPING[kind].from_dict(_without_kernels(self.config))
        return getattr(library, known[kind]), config

    def build(self) -> Any:
        kind, config = self._kind_and_config()
        return kind(config)

    def load(self, tensors: Tensors, origin: object) -> Any:
        """Only the library knows how the names in its files map to those of its layers."""
        kind, config = self._kind_and_config()
        logging = self._imported().logging
        logging.disable_progress_bar()
        network, report = kind.from_pretrained(
            None,
            config=config,
            state_dict=tensors,
            dtype=torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
        lacking = [*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])]
        if lacking := sorted(key for key in lacking if not key.endswith("batches_tracked")):
            raise InputError(
                f"{origin} lacks {len(lacking)} tensors of a {kind.__name__}, or has them in other "
                f"shapes, such as {lacking[0]}. Give a model that was trained to segment."
            )
        return network

    def pieces(self, network: Any) -> Pieces | None:
        kind = self.config["model_type"]
        if kind == "segformer" and network.config.reshape_last_stage:
            encoder, encode = network.segformer, _hidden_states
        elif kind == "upernet":
            encoder, encode = network.backbone, _feature_maps
        else:
            return None
        decoder = network.decode_head
        classifier, decoder.classifier = decoder.classifier, nn.Identity()
        return Pieces(encoder, encode, decoder, classifier, upsamples=kind == "upernet")

    def save(self, network: Any, classes: list[str], folder: Path) -> None:
        names = classes[-network.config.num_labels :]  # One output stands for the second of two.
        network.config.id2label = dict(enumerate(names))
        network.config.label2id = {name: index for index, name in enumerate(names)}
        self._imported().logging.disable_progress_bar()
        network.save_pretrained(folder)


def _hidden_states(encoder: Any, images: Tensor) -> Sequence[Tensor]:
    return encoder(images, output_hidden_states=True, return_dict=True).hidden_states


def _feature_maps(encoder: Any, images: Tensor) -> Sequence[Tensor]:
    return encoder(images, return_dict=True).feature_maps


def _without_kernels(config: Any) -> Any:
    """A key such as `attn_implementation` may name code on the Hub."""
    if not isinstance(config, dict):
        return deepcopy(config)
    return {k: _without_kernels(v) for k, v in config.items() if "_implementation" not in k}


class Smp(Library):
    package, extra = "segmentation-models-pytorch", "smp"
    # What only told it where to find weights before training.
    LOADING_KEYS = ("_model_class", "checkpoint_path", "pretrained_cfg", "pretrained_cfg_overlay")

    @property
    def name(self) -> str:
        encoder = str(self.config.get("encoder_name", "default")).replace(":", "/")
        return f"smp/{self.config['_model_class']}/{encoder}"

    def build(self) -> Any:
        library, kind = self._imported(), str(self.config["_model_class"])
        known = {cls.__name__: cls for cls in library.MODEL_ARCHITECTURES_MAPPING.values()}
        if kind not in known:
            raise InputError(
                f"segmentation_models.pytorch has no {kind}.{suggestion(kind, known)} "
                "A class of your own is given as a `factory`."
            )
        options = {k: v for k, v in self.config.items() if k not in self.LOADING_KEYS}
        network = known[kind](**options | {"encoder_weights": None})
        for name, layer in network.segmentation_head.named_children():
            if isinstance(layer, library.base.modules.Activation):
                setattr(network.segmentation_head, name, nn.Identity())
        return network

    def pieces(self, network: Any) -> Pieces | None:
        if type(network).forward is not self._imported().base.SegmentationModel.forward:
            return None
        return Pieces(network.encoder, _called, network.decoder, network.segmentation_head)

    def save(self, network: Any, classes: list[str], folder: Path) -> None:
        # `encoder_weights` stays None, so loading it does not first download ImageNet's.
        network.save_pretrained(folder)


def _called(encoder: Any, images: Tensor) -> Sequence[Tensor]:
    return encoder(images)


class Factory(Library):
    @property
    def name(self) -> str:
        return self.config["factory"]

    def build(self) -> Any:
        try:
            factory = resolve_name(self.name)
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(
                f"factory: cannot import {self.name} ({error}). Write module:name, and install "
                "the module or put its folder on PYTHONPATH, on every node."
            ) from error
        # Keeps a model file from naming an arbitrary function to call.
        made = factory if isinstance(factory, type) else _return_type(factory)
        if not (isinstance(made, type) and issubclass(made, nn.Module)):
            raise InputError(
                f"factory: {self.name} must be an nn.Module class, or a function that is declared "
                "to return one, as in `def build() -> nn.Module:`."
            )
        try:
            inspect.signature(factory).bind()
        except TypeError as error:
            raise InputError(
                f"factory: {self.name} is called without arguments ({error}). Name a function "
                "that supplies them."
            ) from error
        if not isinstance(network := factory(), nn.Module):
            raise InputError(f"factory: {self.name} gave a {type(network).__name__}, not a module.")
        return network


def _return_type(function: Any) -> Any:
    try:
        return typing.get_type_hints(function).get("return")
    except (NameError, TypeError):
        return None


def _below_prefix(tensors: Tensors, names: list[str], origin: object) -> Tensors:
    """A trainer's checkpoint has the network under a prefix such as `net.`, among other things."""
    needed = [name for name in names if not name.endswith("batches_tracked")]
    prefixes = [key.removesuffix(needed[0]) for key in tensors if key.endswith(needed[0])]
    whole = [prefix for prefix in prefixes if all(prefix + name in tensors for name in needed)]
    if "" in whole or not whole:
        return tensors
    if len(whole) > 1:
        raise InputError(
            f"{origin} holds the network more than once, as {' and '.join(whole)} "
            "Save the state_dict of the one that you want."
        )
    return {k.removeprefix(whole[0]): v for k, v in tensors.items() if k.startswith(whole[0])}


LIBRARIES: dict[str, type[Library]] = {"transformers": Transformers, "smp": Smp, "factory": Factory}


def packages_for(encoder: str) -> list[str]:
    """What a model with this `model.encoder` needs installed, beside raysegda's own."""
    library = LIBRARIES.get(encoder.partition("/")[0])
    return [library.package] if library and library.package else []
