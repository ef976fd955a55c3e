"""The types of the options that encoders and circuits share."""

from typing import Literal

Order = Literal["little", "big"]
Invalid = Literal["nan", "zero"]
Implementation = Literal["pallas", "native", "xla", "interpret"] | None
