"""The fields that sfod-lava adds to NetX, shared by the reader and the writer."""

from pydantic import PositiveInt, field_validator

from sfod_lava.files import Settings
from sfod_lava.graph.graph_only import HostMetadata, IoConfig
from sfod_lava.graph.network import Encoder, Provenance
from sfod_lava.heads import RegisteredHead

FORMAT_VERSION = 1
SUFFIX = ".net"
EXTENSION_GROUP = "sfod_lava"
HEAD_ARRAYS = ("scale", "shift", "weight", "bias")


class HeadDescription(Settings):
    """The node that each level of the head reads, and a detector's head settings."""

    sources: tuple[str, ...]
    decoder: RegisteredHead | None  # None for a classifier


class NetworkDescription(Settings):
    """The JSON document in the dataset sfod_lava/description."""

    outputs: tuple[str, ...]
    steps: PositiveInt
    period: PositiveInt | None
    graded_input: bool
    encoder: Encoder | None = None
    classes: tuple[str, ...] = ()
    head: HeadDescription | None = None
    edges: IoConfig | None = None  # of a network without an encoder
    host: HostMetadata | None = None  # of a hybrid network
    provenance: Provenance

    @field_validator("encoder")
    @classmethod
    def _restore_resize(cls, encoder: Encoder | None) -> Encoder | None:
        return encoder.restore_resize() if encoder else None
