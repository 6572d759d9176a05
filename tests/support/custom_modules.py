"""A user's modules, which tests name by their import paths."""

import torch
from torch import nn
from torch.nn import functional

from sfod_lava.models.blocks import Conv, ConvT
from sfod_lava.models.slayer import cuba


class Backbone(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = Conv(4, 8, 3, stride=2, padding=1)
        self.residual = Conv(8, 8, 3, padding=1)
        self.down = Conv(8, 8, 3, stride=2, padding=1)
        self.up = ConvT(8, 4, 4, 2, 1, (12, 16))

    def forward(self, spikes):
        pooled = functional.max_pool3d(self.stem(spikes), (2, 2, 1))
        coarse = self.down(pooled + self.residual(pooled))
        return torch.cat([pooled, self.up(coarse)], 1), coarse


class Head(nn.Module):
    def __init__(self, *channel_counts):
        super().__init__()
        self.towers = nn.ModuleList(Conv(channels, 6, 3, padding=1) for channels in channel_counts)

    def forward(self, *maps):
        return [tower(level) for tower, level in zip(self.towers, maps, strict=True)]


class SharedWeights(Backbone):
    def forward(self, spikes):
        first = self.residual(self.stem(spikes))
        return first, self.residual(first)


class Scaled(Backbone):
    def forward(self, spikes):
        return [level * 2 for level in super().forward(spikes)]


def create_stock_backbone():
    neuron = {"threshold": 1, "current_decay": 1, "voltage_decay": 0.5}
    return nn.Sequential(cuba.Conv(neuron, 4, 8, 3, padding=1))


def create_single_level_backbone():
    return nn.Sequential(Conv(4, 8, 3, stride=2))


def create_two_channel_backbone():
    return nn.Sequential(Conv(2, 8, 3))
