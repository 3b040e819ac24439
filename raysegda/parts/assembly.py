"""Building the parts that a config turns on, in the order in which they act."""

from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name
from typing import Any

from raysegda.config.loading import build
from raysegda.config.parts import DIAGNOSTICS, Declaration, acting
from raysegda.config.plugins import find_class
from raysegda.config.types import Section
from raysegda.data.seeding import generator
from raysegda.parts.base import Context, Part, seed_torch


def assemble(context: Context) -> set[str]:
    """Fill `context.parts`, by their keys in checkpoints. Returns those that wait for a teacher."""
    config = context.config
    makers = {part.name: _maker(part) for part in acting(config) if part.code}
    for number, entry in enumerate(config.parts):
        kind, options = plugged_in(entry)
        makers[f"plugin{number}"] = partial(kind, options=options)
    if not DIAGNOSTICS.obstacle(config):
        makers[DIAGNOSTICS.name] = _maker(DIAGNOSTICS)
    for name, make in makers.items():
        seed_torch(generator(config.seed, 0, 0, f"init {name}"))
        context.parts[name] = make(context)
    return {part.name for part in (*acting(config), DIAGNOSTICS) if part.self_trains}


def _maker(part: Declaration) -> Callable[[Context], Part]:
    return resolve_name(f"raysegda.parts.{part.code}")


def plugged_in(entry: dict[str, Any]) -> tuple[type[Part], Section]:
    kind = find_class("parts", entry.get("class"), Part)
    return kind, build(kind.Options, {k: v for k, v in entry.items() if k != "class"})
