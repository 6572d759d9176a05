"""Convert between a hybrid network's model and its recipe, checkpoint and NetX file."""

import pkgutil
from typing import cast

import torch

from sfod_lava.errors import InputError
from sfod_lava.files import PathLike
from sfod_lava.graph.graph_only import GraphOnlyNetwork, Host, HostMetadata
from sfod_lava.graph.network import Provenance
from sfod_lava.hybrid.base import Hybrid
from sfod_lava.hybrid.recipes import (
    CodingRecipe,
    HybridRecipe,
    ModulationRecipe,
    ReasoningRecipe,
    SensingRecipe,
    parse_hybrid_recipe,
)
from sfod_lava.training.checkpoint import TrainingState, open_checkpoint

# Import paths, so that a kind's libraries are loaded only when it is used.
MODEL_CLASS_PATHS: dict[type[HybridRecipe], str] = {
    CodingRecipe: "sfod_lava.hybrid.coding.coding_network:CodingNetwork",
    ModulationRecipe: "sfod_lava.hybrid.modulation.modulation_network:ModulationNetwork",
    ReasoningRecipe: "sfod_lava.hybrid.reasoning.reasoning_network:ReasoningNetwork",
    SensingRecipe: "sfod_lava.hybrid.sensing.sensing_network:SensingNetwork",
}


def create_seeded_hybrid(recipe: HybridRecipe) -> Hybrid:
    """Return the untrained model of `recipe`, initialised from its seed, in evaluation mode."""
    model_class = pkgutil.resolve_name(MODEL_CLASS_PATHS[type(recipe)])
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(recipe.seed)
        model: Hybrid = model_class(recipe)
    return model.eval()


def load_hybrid_checkpoint(path: PathLike) -> TrainingState:
    """Return the training state in the checkpoint file or directory `path`."""
    with open_checkpoint(path) as (description, arrays):
        recipe = parse_hybrid_recipe(description.recipe, path)
        return TrainingState.restore_from_arrays(description, arrays, recipe, create_seeded_hybrid(recipe))


def export_hybrid(checkpoint: TrainingState) -> GraphOnlyNetwork:
    """Return the network to export: the model's graph, with the host's recipe, cost and weights."""
    model: Hybrid = checkpoint.model
    cost = model.compute_host_cost()
    metadata = HostMetadata(recipe=model.recipe.model_dump(mode="json"), macs=cost.macs, values=cost.values)
    arrays = {name: value.numpy().copy() for name, value in model.host.state_dict().items()}
    provenance = checkpoint.update_provenance(Provenance())
    return GraphOnlyNetwork(model.build_graph(), provenance=provenance, host=Host(metadata, arrays))


def import_hybrid(network: GraphOnlyNetwork) -> Hybrid:
    """Return the model of `network`. Only its `host` has trained weights; the spiking part is `network.graph`."""
    name = network.provenance.name
    host = cast(Host, network.host)
    model = create_seeded_hybrid(parse_hybrid_recipe(host.metadata.recipe, name))
    try:
        model.host.load_state_dict({key: torch.from_numpy(array) for key, array in host.arrays.items()})
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"the host's weights in {name} do not match its recipe; export it again") from error
    return model
