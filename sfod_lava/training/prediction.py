"""Predict with a torch model: for validation, and for models that cannot be exported."""

from collections.abc import Sequence

import torch

from sfod_lava.datasets.samples import Sample, VoxelCubes, select_spaced_indices
from sfod_lava.distributed import DistributedContext
from sfod_lava.events.boxes import Boxes
from sfod_lava.inference.decoding import Prediction
from sfod_lava.inference.detection import detect_boxes
from sfod_lava.models.model import Model, Outputs
from sfod_lava.training.batches import convert_to_spike_tensor

CALIBRATION_BATCH_COUNT = 10  # the number of batches that the running statistics weight equally


def predict_samples(model: Model, samples: Sequence[Sample], batch_size: int) -> list[Prediction]:
    """Return the prediction for each of `samples`.

    In a distributed run the processes split every `batch_size` samples, and each receives all predictions.
    """
    world = DistributedContext.read_environment()
    local_predictions = [
        _predict_batch(model, samples[batch])
        for batch in world.list_local_batches(len(samples), max(1, batch_size // world.size))
    ]
    return [prediction for batch in world.gather_batch_results(local_predictions) for prediction in batch]


@torch.no_grad()
def calibrate_batch_norm(model: Model, samples: Sequence[Sample], batch_size: int) -> None:
    """Recompute batch norm's running statistics on unaugmented `samples`, as averaged weights require."""
    world = DistributedContext.read_environment()
    device = next(model.parameters()).device
    selected_samples = [
        samples[index] for index in select_spaced_indices(len(samples), CALIBRATION_BATCH_COUNT * batch_size)
    ]
    for name, buffer in model.named_buffers():
        if name.endswith(("batches_seen", "num_batches_tracked")):
            buffer.zero_()
    batch_count = max(1, len(selected_samples) // batch_size)
    for batch_index in range(batch_count):  # strided, so that each batch holds every class
        model.train()(
            convert_to_spike_tensor(
                VoxelCubes(selected_samples[batch_index::batch_count][world.rank :: world.size])[:]
            ).to(device)
        )


@torch.no_grad()
def _predict_batch(model: Model, samples: Sequence[Sample]) -> list[Prediction]:
    outputs = model(convert_to_spike_tensor(VoxelCubes(samples)[:]).to(next(model.parameters()).device))
    encoder = model.architecture.encoder
    if not model.architecture.decoder:
        return outputs.argmax(1).tolist()
    input_size = (encoder.width, encoder.height)
    detections = zip(samples, decode_detections(model, outputs), strict=True)
    return [boxes.rescale_corners(input_size, sample.windows.sensor) for sample, boxes in detections]


def decode_detections(model: Model, outputs: Outputs) -> list[Boxes]:
    """Return each sample's boxes in input pixels, from the logits and offsets that a detector `model` returned."""
    logits, offsets = (output.float().numpy(force=True) for output in outputs)
    return [detect_boxes(model.anchors, *predictions) for predictions in zip(logits, offsets, strict=True)]
