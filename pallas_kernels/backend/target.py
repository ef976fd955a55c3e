"""The device that a kernel is compiled for."""

import dataclasses
import re

# The most shared memory of one program, in KiB. Other cards have their vendor's least.
_SHARED_KIB = {
    **dict.fromkeys(["sm_80", "sm_87"], 163),
    **dict.fromkeys(["sm_90", "sm_100", "sm_101", "sm_103", "sm_110"], 227),
    "gfx950": 160,
}
_LEAST_SHARED_KIB = {"cuda": 99, "rocm": 64}


@dataclasses.dataclass(frozen=True)
class Target:
    """The device that a kernel is being compiled for."""

    platform: str  # "cuda", "rocm" or "interpret"
    device_kind: str
    architecture: str = ""  # such as "sm_90" or "gfx942"; empty if it is not known

    @property
    def interpret(self) -> bool:
        return self.platform == "interpret"

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability, such as 90, and 0 for any other device."""
        return int(self.architecture[3:]) if self.architecture.startswith("sm_") else 0

    @property
    def lanes(self) -> int:
        """The threads of a warp. Instinct cards have 64, and Radeon cards 32 as NVIDIA's do."""
        return 64 if self.architecture.startswith("gfx9") else 32

    @property
    def most_shared_bytes(self) -> int:
        return 1024 * _SHARED_KIB.get(self.architecture, _LEAST_SHARED_KIB[self.platform])

    @property
    def tensor_memory_columns(self) -> int:
        """The size of the memory in which Blackwell's server cards keep large dots, or else 0."""
        is_desktop_blackwell = 120 <= self.capability < 130
        return 512 if self.capability >= 100 and not is_desktop_blackwell else 0

    @property
    def is_large(self) -> bool:
        """Whether this is a Hopper or Blackwell server card; others get the safe tiles."""
        return bool(re.search(r"NVIDIA G?[HB]\d00", self.device_kind))

    @property
    def is_hopper(self) -> bool:
        return bool(re.search(r"NVIDIA G?H\d00", self.device_kind))

    @property
    def can_use_l2(self) -> bool:
        """Whether a kernel may prefetch and wait for others, and L2 is large enough to gain."""
        return self.platform == "cuda" and self.is_large


class TooLargeError(ValueError):
    """A batch is past a limit of the device, and the caller has to split it."""


# The interpreter takes the tiles of the card that was measured.
INTERPRETER = Target("interpret", "NVIDIA H200")
