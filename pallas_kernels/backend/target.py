"""The device that a kernel is compiled for."""

import dataclasses
import re


@dataclasses.dataclass(frozen=True)
class Target:
    """The device that a kernel is being compiled for."""

    platform: str  # "cuda", "rocm" or "interpret"
    device_kind: str

    @property
    def interpret(self) -> bool:
        return self.platform == "interpret"

    @property
    def is_large(self) -> bool:
        """Whether this is a Hopper or Blackwell server card; others get the safe tiles."""
        return bool(re.search(r"NVIDIA G?[HB]\d00", self.device_kind))


# The interpreter takes the tiles of the card that was measured.
INTERPRETER = Target("interpret", "NVIDIA H200")
