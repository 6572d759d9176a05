"""Detect a training that has diverged or stalled, and describe the cause."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sfod_lava.errors import RunError
from sfod_lava.models.blocks import LEARNING_RATE_HINT, FoldedBlock
from sfod_lava.models.model import Model, Outputs


def get_max_stalled_steps(step_count: int) -> int:
    """Return the limit on consecutive stalled steps: the training's `step_count`, clamped to [5, 50]."""
    return min(50, max(5, step_count))


def create_divergence_error(module: torch.nn.Module, step: int, loss: float) -> RunError:
    """Return the error for a non-finite `loss` or gradient at `step`, naming a non-finite tensor of `module`."""
    state = module.state_dict()
    non_finite_name = next((name for name, values in state.items() if not values.isfinite().all()), None)
    max_weight = max(float(weight.detach().abs().max()) for weight in module.parameters())
    cause = f"{non_finite_name} is not finite" if non_finite_name else f"its largest weight is {max_weight:.3g}"
    return RunError(
        f"training diverged at step {step}: the loss ({loss:.3g}) or its gradient is not finite, and {cause}. "
        f"{LEARNING_RATE_HINT}"
    )


@torch.no_grad()
def check_weights(module: torch.nn.Module, step: int) -> None:
    """Raise if the weights of `module` are not finite, or exceed Loihi's range.

    Call this before overwriting a checkpoint: the loss would reveal the divergence only in the next step.
    """
    if not all(weight.isfinite().all() for weight in module.parameters()):
        raise RunError(f"training diverged at step {step}: its weights are not finite. {LEARNING_RATE_HINT}")
    for block in module.modules():
        if isinstance(block, FoldedBlock) and block.neurons == "loihi":
            block.quantise_parameters()  # raises if the weights exceed Loihi's range


def create_constant_loss_error(stage_title: str, step: int, losses: Sequence[float]) -> RunError:
    """Return the error for a stage whose recent `losses` are all equal."""
    return RunError(
        f"training stopped at step {step} ({stage_title}): the loss has been {losses[0]:.3g} for {len(losses)} "
        f"batches, "
        "so the last layer is silent. Lower the thresholds or the learning rate, and train into a new --out directory"
    )


class StepMetrics(NamedTuple):
    """The scalars that one training step reports."""

    loss: float
    synaptic_activity: float  # the fraction of synapses that carried a spike
    stalled: float  # 1 if no spike reached a synapse, or every sample got the same outputs
    gradient_norm: float  # before clipping


@torch.no_grad()
def compute_step_metrics(loss: Tensor, activity: Tensor, outputs: Outputs) -> Tensor:
    """Return the first three `StepMetrics` as a tensor on the device, without waiting for it.

    A silent layer results in equal outputs, even where biases keep the later layers firing.
    """
    stalled = activity == 0
    if len(outputs[0]) > 1:
        stalled = stalled | torch.stack([torch.isclose(output, output[:1]).all() for output in outputs]).all()
    return torch.stack([loss.float(), activity.float(), stalled.float()])


def create_constant_output_error(model: Model, spikes: Tensor, step: int, stalled_step_count: int) -> RunError:
    """Return the error for outputs that have not depended on the input for `stalled_step_count` steps.

    It names the first layer that responds identically to the two most active of the (N, C, H, W, T) `spikes`.
    """
    problem = f"training stopped at step {step}: for {stalled_step_count} steps every sample has had the same output"
    if not spikes.any():
        return RunError(f"{problem}. The windows contain no events; check the sensor and time unit with `inspect`")
    most_active = spikes[spikes.flatten(1).sum(1).argsort()[-2:]]
    layer_spikes = model.record_spikes(most_active.permute(0, 4, 1, 2, 3).cpu().numpy())
    cause = ""
    for name, output_spikes in layer_spikes.items():
        if (output_spikes == output_spikes[:1]).all():
            cause = f", and layer {name} {'ignores its input' if output_spikes.any() else 'is silent'}"
            break
    return RunError(f"{problem}{cause}. {LEARNING_RATE_HINT}; if there is an operations_penalty, lower that")
