"""Randomness as a function of (seed, step, slot, purpose): no draw depends on an earlier one."""

import zlib

import numpy as np


def generator(seed: int, step: int, slot: int, purpose: str) -> np.random.Generator:
    return np.random.default_rng([seed, step, slot, zlib.crc32(purpose.encode())])
