"""Event recordings, their encoding as spikes, and a simulated event camera."""

from sfod_lava.events.readers import open_recording
from sfod_lava.events.recording import Events, Recording, Size

__all__ = ["Events", "Recording", "Size", "open_recording"]
