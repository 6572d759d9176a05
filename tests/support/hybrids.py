"""Recipe overrides that make each hybrid network small, and a test video for tracking."""

import cv2
import numpy as np

SMALL_HYBRIDS = {
    "hybrid-units": ["grid=false", "encoder=first-spike", "window=20", "units.steps=60", "classifier.steps=60"],
    "hsn": [
        *("width=48", "height=32", "channels=2", "head_channels=8", "scenes={train=6,test=2}"),
        *("ann={steps=4,batch_size=4}", "snn={steps=4,batch_size=4}"),
    ],
    "hmn": [
        *("encoder={width=10,height=10,steps=4}", "tasks=8", "other_tasks=0", "neurons=64", "open_share=0.4"),
        *("thresholds=[0.3,0.2,0.2]", "modulator={steps=60,batch_size=32}", "branch.steps=25", "baselines=false"),
    ],
    "hrn": ["scenes={train=30,test=2}", "collisions={steps=200,batch_size=8,learning_rate=0.01}", "channels=8"],
}
FRAME_COUNT = 6
PIXELS_PER_FRAME = 8


def write_video(directory):
    """Write a 25 Hz video of a textured square that moves to the right, with its box file, and return its path."""
    path = directory / "square.avi"
    rng = np.random.default_rng(0)
    texture = cv2.resize(rng.integers(130, 255, (8, 8, 3), np.uint8), (40, 40))
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 25, (192, 128))
    for frame in range(FRAME_COUNT):
        image = np.full((128, 192, 3), 30, np.uint8)
        image[40:80, 20 + PIXELS_PER_FRAME * frame : 60 + PIXELS_PER_FRAME * frame] = texture
        writer.write(image)
    writer.release()
    path.with_suffix(".txt").write_text(
        "".join(f"{20 + PIXELS_PER_FRAME * frame},40,40,40\n" for frame in range(FRAME_COUNT))
    )
    return path
