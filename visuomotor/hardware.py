"""Accelerators by name, with their makers' figures. Only the standard library is needed here."""

import re
from typing import NamedTuple

from visuomotor.errors import UserError

_MOST_CHIPS = 2**17


class Chip(NamedTuple):
    name: str
    platform: str
    kind: str  # A pattern for JAX's `device_kind`.
    tflops: float  # Dense bfloat16.
    memory_gb: float
    memory_gb_per_second: float
    link_gb_per_second: float  # What one chip can send to the others of a pod.
    per_host: int
    counted_twice: bool = False  # Whether a pod's name counts its two cores.


# Between hosts, a GPU is taken to have a 400 Gbit/s port of its own, and an A100 or L4 half or a quarter of that.
CHIPS = {
    chip.name: chip
    for chip in [
        Chip("v4", "tpu", r"TPU v4$", 275, 34.4, 1230, 270, 4, counted_twice=True),
        Chip("v5e", "tpu", r"TPU v5( lite|e)$", 197, 17.2, 820, 180, 4),
        Chip("v5p", "tpu", r"TPU v5p?$", 459, 103, 2460, 540, 4, counted_twice=True),
        Chip("v6e", "tpu", r"TPU v6( lite|e)$", 920, 34.4, 1640, 360, 4),
        Chip("l4", "cuda", r"NVIDIA L4$", 121, 24, 300, 12, 8),
        Chip("a100-40gb", "cuda", r"NVIDIA A100.*40GB", 312, 40, 1555, 25, 8),
        Chip("a100", "cuda", r"NVIDIA A100", 312, 80, 2039, 25, 8),
        Chip("h100", "cuda", r"NVIDIA H100 80GB HBM3", 989, 80, 3350, 50, 8),
        Chip("h200", "cuda", r"NVIDIA H200$", 989, 141, 4800, 50, 8),
    ]
}


class Pod(NamedTuple):
    chip: Chip
    chips: int

    @property
    def hosts(self) -> int:
        is_one_machine = self.chips <= 8 and self.chip.name in ("v5e", "v6e")
        return 1 if is_one_machine else -(-self.chips // self.chip.per_host)


def parse_devices(text: str) -> Pod:
    """From a name such as `v5e-256` or `h100-8`."""
    name = text.strip().lower().replace("v5litepod", "v5e")
    match = re.fullmatch(r"(.+)-([1-9][0-9]{0,5})", name if name not in CHIPS else f"{name}-1")
    if not match or match[1] not in CHIPS or int(match[2]) > _MOST_CHIPS:
        raise UserError(f"--devices is '{text}'. Give CHIP-COUNT, such as v5e-256, with one of: {', '.join(CHIPS)}.")
    chip, count = CHIPS[match[1]], int(match[2])
    if chip.counted_twice and count % 2:
        raise UserError(f"--devices is '{text}'. A {chip.name} pod's name counts cores, two for each chip.")
    return Pod(chip, count // (1 + chip.counted_twice))


def chip_of(device_kind: str) -> Chip | None:
    return next((chip for chip in CHIPS.values() if re.match(chip.kind, device_kind)), None)
