"""A backbone that is defined in one file and registered works in every stage."""

import pytest

from sfod_lava import api, netx
from sfod_lava.errors import GraphError, InputError
from sfod_lava.models.backbones import BACKBONES
from sfod_lava.models.backbones.base import Backbone
from sfod_lava.models.connectivity import TopologyBuilder
from sfod_lava.models.model import Model
from tests.support.chains import SMALL_CHAIN

RESIDUAL_CHANGES = [*SMALL_CHAIN, "model.backbone=residual", "model.growth=8"]


class ResidualBackbone(Backbone):
    """A stem and two residual stages of `growth` channels."""

    def add_layers(self, builder: TopologyBuilder, architecture):
        node = builder.add_conv("backbone.stem", builder.input, architecture.growth, kernel=5, stride=4)
        outputs = []
        for prefix in ("backbone.stage1", "backbone.stage2"):
            shortcut = builder.add_conv(f"{prefix}.down", node, architecture.growth, kernel=3, stride=2)
            residual = builder.add_conv(f"{prefix}.conv", shortcut, architecture.growth, kernel=3)
            node = builder.add_sum(f"{prefix}.sum", [shortcut, residual])
            outputs.append(node)
        return outputs


@pytest.fixture(autouse=True)
def residual_backbone_registration(monkeypatch):
    monkeypatch.setitem(BACKBONES, "residual", ResidualBackbone())


def test_registered_backbone_trains_exports_loads_and_evaluates(scenes, tmp_path):
    recipe = api.load_recipe("sfod-chain", RESIDUAL_CHANGES)
    trained = api.train(recipe, tmp_path, scenes)
    api.export(trained.checkpoint, tmp_path / "residual.net")
    network = netx.load(tmp_path / "residual.net")
    assert [level.source for level in network.head_levels] == ["backbone.stage1.sum", "backbone.stage2.sum"]
    evaluation = api.evaluate(network, trained.data)
    assert evaluation.backbone_firing_rate > 0
    assert evaluation.scores == api.evaluate(trained.checkpoint, trained.data).scores


def test_backbone_with_the_wrong_level_count_is_rejected():
    recipe = api.load_recipe("sfod-chain", [*RESIDUAL_CHANGES, "model.decoder.aspect_ratios=[[2]]"])
    with pytest.raises(GraphError, match="residual returns 2 feature maps, but the head reads 1"):
        Model(recipe.model)


def test_unregistered_backbone_is_rejected():
    with pytest.raises(InputError, match="backbone must be chain, densenet, residual, timm/NAME"):
        api.load_recipe("sfod-chain", ["model.backbone=resnet"])
