"""Show that each row of the SFOD paper's Tables 2 and 4 trains: its loss on one small generated batch falls."""

import numpy as np
import torch

from sfod_lava.events import Size
from sfod_lava.events.boxes import Boxes
from sfod_lava.events.generated import generate_scene
from sfod_lava.events.voxel import encode_voxel_cube
from sfod_lava.models.presets import PRESETS
from sfod_lava.training.batches import convert_to_spike_tensor
from sfod_lava.training.labels import pad_boxes
from sfod_lava.training.losses import compute_classification_loss, compute_ssd_loss
from sfod_lava.training.optimizers import create_optimizer
from sfod_lava.training.recipe import load_recipe
from sfod_lava.training.transfer import create_initial_model

STEPS = 6
ROWS = [name for name in PRESETS if name not in ("sfod-tiny", "sfod-nano", "sfod-chain")] + ["gen1-count"]


def train_steps(name):
    """Yield the loss of each step, for the recipe `name` at its full width on a small input."""
    size, count = (Size(96, 64), 2) if load_recipe(name).model.decoder else (Size(32, 32), 4)
    recipe = load_recipe(name, [f"model.encoder={{width={size.width}, height={size.height}}}"])
    scenes = [generate_scene(Size(128, 96), 100_000, np.random.default_rng(seed)) for seed in range(count)]
    spikes = convert_to_spike_tensor(
        np.stack([encode_voxel_cube(events, 0, recipe.model.encoder, Size(128, 96)) for events, _ in scenes])
    )
    corners = (np.stack([rows["x"], rows["y"], rows["x"] + rows["w"], rows["y"] + rows["h"]], 1) for _, rows in scenes)
    boxes = [
        Boxes.from_labels(name, scene_corners, np.zeros(len(scene_corners))).rescale_corners((128, 96), size)
        for scene_corners in corners
    ]
    model = create_initial_model(recipe)
    optimizer = create_optimizer(model, recipe.training)
    for _ in range(STEPS):
        outputs = model(spikes)
        if recipe.model.decoder:
            loss = compute_ssd_loss(model.anchors, *outputs, pad_boxes(boxes))
        else:
            loss = compute_classification_loss(outputs, torch.eye(2)[[0, 1, 0, 1]], recipe.training.loss)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


if __name__ == "__main__":
    for row in ROWS:
        print(row, *(f"{loss:.3g}" for loss in train_steps(row)), flush=True)
