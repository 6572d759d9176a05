"""Initial weights and teachers from previous trainings and exported networks."""

from collections.abc import Iterable, Sequence

from torch import Tensor, nn

from sfod_lava import netx
from sfod_lava.datasets.samples import Sample, VoxelCubes, select_spaced_indices
from sfod_lava.errors import InputError
from sfod_lava.events.generated import generate_windows
from sfod_lava.files import PathLike
from sfod_lava.graph.network import Network
from sfod_lava.models.backbones.custom import Blocks, import_network, trace_network
from sfod_lava.models.model import Model
from sfod_lava.models.unfolding import load_exported_weights
from sfod_lava.models.untrained import create_seeded_model
from sfod_lava.training.batches import convert_to_spike_tensor
from sfod_lava.training.checkpoint import Checkpoint, Weights, get_shapes
from sfod_lava.training.recipe import DATA_DEFAULTS, Recipe, is_exported_network

CALIBRATION_PIXELS = 16 * 256 * 192  # bounds the memory for measuring an exported network's statistics
GENERATED_WINDOW_COUNT = 4
CLASSIFIER_WEIGHT_KEY = "circuit.blocks.classifier.synapse.weight"


def create_initial_model(recipe: Recipe, samples: Sequence[Sample] = (), module: nn.Module | None = None) -> Model:
    """Return the model before its first step.

    Its weights are seeded; then replaced by those of `module` or of the modules that the recipe names; and then by
    those of `training.start_from`. An exported network's statistics are measured on some of the training `samples`, or
    without them on generated scenes.
    """
    model = create_seeded_model(recipe.model, recipe.seed)
    source = recipe.training.start_from
    if isinstance(module, Model):
        _load_weights(model, module.state_dict(), module.architecture.classes, "the model", recipe.name)
    elif module is not None:
        _load_blocks(model, trace_network(recipe.model, module).blocks)
    elif recipe.model.has_import_paths:
        _load_blocks(model, import_network(recipe.model, recipe.seed).blocks)
    elif recipe.model.has_timm_backbone and source is None:
        model.circuit.load_pretrained_weights()
    if source is None:
        return model
    if is_exported_network(source):
        weights, classes = _load_exported_weights(source, recipe, samples)
    else:
        source_model = Checkpoint.load_file(source, use_best=True).model
        weights = source_model.state_dict()
        classes = source_model.architecture.classes
    _load_weights(model, weights, classes, source, recipe.name)
    return model


def attach_module(recipe: Recipe, module: nn.Module) -> Recipe:
    """Return `recipe` with the architecture of `module`: a `Model`, or a module with all the spiking layers."""
    if isinstance(module, Model):
        return recipe.model_copy(update={"model": module.architecture} | dict.fromkeys(DATA_DEFAULTS, False))
    return recipe.model_copy(update={"model": trace_network(recipe.model, module).architecture})


def update_module(module: nn.Module, checkpoint: PathLike) -> None:
    """Copy the weights to export from `checkpoint` into the `module` that was passed to `attach_module`."""
    trained = Checkpoint.load_file(checkpoint, use_best=True).model
    if isinstance(module, Model):
        module.load_state_dict(trained.state_dict())
        return
    for name, block in trace_network(trained.architecture, module).blocks.items():
        block.load_state_dict(trained.circuit.get_block(name).state_dict())
        block.largest_input = trained.circuit.get_block(name).largest_input


def _load_blocks(model: Model, blocks: Blocks) -> None:
    for name, block in blocks.items():
        model.circuit.get_block(name).load_state_dict(block.state_dict())


def _load_exported_weights(path: str, recipe: Recipe, samples: Sequence[Sample]) -> tuple[Weights, tuple[str, ...]]:
    """Return the weights of the exported network's layers that the recipe has too, and the network's classes."""
    network = netx.load(path)
    if not isinstance(network, Network):
        raise InputError(f"{path} has no encoder or classes; give a detector or classifier as training.start_from")
    if recipe.model.has_timm_backbone:
        raise _create_backbone_error(path, recipe.name)
    model = create_seeded_model(
        recipe.model.model_copy(update={"classes": network.classes, "neurons": "loihi"}), recipe.seed
    )
    loaded = load_exported_weights(network, model, _get_calibration_spikes(recipe, samples))
    backbone_layer_count = sum(
        layer.name.startswith("backbone.") and not layer.is_max_pool for layer in network.graph.layers
    )
    if backbone_layer_count > len(model.get_backbone_modules()):
        raise _create_backbone_error(path, recipe.name)
    return _select_weights(model.state_dict(), loaded), network.classes


def _get_calibration_spikes(recipe: Recipe, samples: Sequence[Sample]) -> Tensor:
    encoder = recipe.model.encoder
    if not samples:
        return convert_to_spike_tensor(generate_windows(encoder, GENERATED_WINDOW_COUNT, recipe.seed))
    window_count = max(1, CALIBRATION_PIXELS // (encoder.width * encoder.height))
    return convert_to_spike_tensor(
        VoxelCubes([samples[index] for index in select_spaced_indices(len(samples), window_count)])[:]
    )


def _load_weights(model: Model, weights: Weights, classes: Sequence[str], source: str, recipe_name: str) -> None:
    """Load all of `weights`, which were trained for `classes`, if the shapes match, or else the backbone's."""
    state = model.state_dict()
    weights = weights | _map_class_rows(model, weights, classes)
    if get_shapes(weights) != get_shapes(state):
        backbone = _select_weights(state, model.get_backbone_modules())
        weights = {name: values for name, values in weights.items() if name in backbone or ".backbone/" in name}
        if get_shapes(weights) != get_shapes(backbone):
            raise _create_backbone_error(source, recipe_name)
    model.load_state_dict(state | weights)


def _map_class_rows(model: Model, weights: Weights, classes: Sequence[str]) -> Weights:
    """Return the output layers of `weights` for the classes of `model`. A new class keeps the rows of `model`."""
    decoder = model.architecture.decoder
    offset_count = decoder.offset_count if decoder else 0
    source_rows = {name.lower(): offset_count + index for index, name in enumerate(classes)}
    rearranged = {}
    for key, values in model.state_dict().items():
        is_output_layer = key == CLASSIFIER_WEIGHT_KEY or (key.startswith("predictors.") and ".conv." in key)
        if not is_output_layer or key not in weights:
            continue
        rows = values.clone().unflatten(0, (-1, offset_count + len(model.architecture.classes)))
        if weights[key].shape != (len(rows) * (offset_count + len(classes)), *values.shape[1:]):
            rearranged[key] = values[:0]  # an empty tensor forces a shape mismatch, even if the row counts are equal
            continue
        source = weights[key].unflatten(0, (len(rows), -1))
        rows[:, :offset_count] = source[:, :offset_count]
        for index, name in enumerate(_list_classes(model), start=offset_count):
            if name in source_rows:
                rows[:, index] = source[:, source_rows[name]]
        rearranged[key] = rows.flatten(0, 1)
    return rearranged


def _select_weights(weights: Weights, module_names: Iterable[str]) -> Weights:
    prefixes = tuple(f"{name}." for name in module_names)
    return {name: values for name, values in weights.items() if name.startswith(prefixes)}


def _create_backbone_error(source: str, recipe_name: str) -> InputError:
    return InputError(
        f"{source} has another backbone than the recipe {recipe_name}; give the recipe the preset, the [model] layers "
        "and the encoder.micro_bins with which training.start_from was trained"
    )


def load_teacher(recipe: Recipe) -> Checkpoint | None:
    """Load `training.teacher`, or return None if it is not set. Raises InputError if it is incompatible."""
    if (path := recipe.training.teacher) is None:
        return None
    teacher = Checkpoint.load_file(path, use_best=True)
    _check_teacher(recipe, teacher.model, path)
    return teacher


def check_dependency_recipe(recipe: Recipe, key: str, dependency: Recipe) -> None:
    """Raise InputError if the untrained `dependency` is incompatible with `recipe`, before time is spent training it.

    `key` is "teacher" or "start_from".
    """
    source = Model(dependency.model)
    if key == "teacher":
        _check_teacher(recipe, source, dependency.name)
    else:
        _load_weights(Model(recipe.model), source.state_dict(), dependency.model.classes, dependency.name, recipe.name)


def _check_teacher(recipe: Recipe, teacher: Model, path: str) -> None:
    # A timm backbone has an input channel for each step; spiking layers take any number of steps.
    options = {"steps": teacher.architecture.has_timm_backbone, "map_sizes": recipe.training.feature_distillation > 0}
    expected = _describe_interface(Model(recipe.model), **options)
    for part, actual in _describe_interface(teacher, **options).items():
        if actual != expected[part]:
            raise InputError(
                f"the teacher {path} and the recipe {recipe.name} need the same {part}; "
                "set training.teacher to another teacher, or to false"
            )


def _list_classes(model: Model) -> list[str]:
    return [name.lower() for name in model.architecture.classes]


def _describe_interface(model: Model, steps: bool, map_sizes: bool) -> dict[str, object]:
    """Return the properties that teacher and student must have in common, optionally with `steps` and `map_sizes`."""
    encoder = model.architecture.encoder
    decoder = model.architecture.decoder
    return {
        "classes": _list_classes(model),
        "encoder": (encoder.shape, encoder.window_us, steps and encoder.steps),
        "default boxes": decoder and (decoder.box_coding, model.anchors.boxes.tolist()),
        "feature map sizes": map_sizes and [shape[1:] for shape in model.feature_shapes],
    }
