"""The moving average of the weights follows its formula, resumes exactly, and keeps its step count on the host."""

import copy

import pytest
import torch
from lightning.pytorch import Callback
from torch import nn

from sfod_lava import api
from sfod_lava.training.averaging import WeightAverage
from sfod_lava.training.checkpoint import Checkpoint
from tests.support.fuzzing import STORED

DECAY = 0.6  # the decay takes over from 10 / step at step 25


class ReferenceAverage(Callback):
    """Averages the model's `state_dict` by the formula."""

    def __init__(self):
        self.weights = {}
        self.step = 0

    def update_weights(self, model):
        self.step += 1
        source_weight = max(1 - DECAY, min(1, 10 / self.step))
        for name, tensor in model.state_dict().items():
            if name in self.weights and tensor.is_floating_point():
                self.weights[name].lerp_(tensor, source_weight)
            else:
                self.weights[name] = tensor.clone()

    def on_train_batch_end(self, trainer, stage, *_):
        self.update_weights(stage.model)


def create_model():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))  # the batch norm has an integer buffer


@pytest.mark.parametrize("resume_step", [1, 15, 28])
def test_a_resumed_average_equals_the_formula(resume_step):
    model = create_model()
    reference = ReferenceAverage()
    average = WeightAverage(model, DECAY, {}, 0)
    for step in range(30):
        if step == resume_step:
            average = WeightAverage(model, DECAY, copy.deepcopy(average.weights), step)
        nn.init.normal_(model[0].weight)
        model(torch.randn(5, 3))
        average.update_weights()
        reference.update_weights(model)
        torch.testing.assert_close(average.weights, reference.weights, rtol=0, atol=0)


def test_an_update_reads_no_value_from_the_device():
    """Reading a value from the meta device raises, as does converting a step count that was copied to it."""
    average = WeightAverage(create_model().to("meta"), DECAY, {}, 0)
    for _ in range(3):
        average.update_weights()
    assert all(tensor.is_meta for tensor in average.weights.values())


def test_a_checkpoint_stores_the_average_of_every_step(tmp_path):
    reference = ReferenceAverage()
    recipe = api.load_recipe(STORED / "recipe-1.toml", [f"training={{epochs=7,average={DECAY},validate_every=6}}"])
    checkpoint = Checkpoint.load_file(api.train(recipe, tmp_path, STORED / "scenes", callbacks=[reference]).checkpoint)
    assert checkpoint.step > 10
    torch.testing.assert_close(checkpoint.averaged, reference.weights, rtol=0, atol=0)
