"""NIR's continuous-time neurons as difference equations, by Euler's method."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple, get_args

import nir
import numpy as np

from sfod_lava.errors import GraphError
from sfod_lava.graph.nodes import Array

type NeuronReset = Literal["zero", "subtract", "zero-delayed", "subtract-delayed"]

NEURON_RESETS = get_args(NeuronReset.__value__)  # "-delayed" is snnTorch's reset_delay=True
RESETTING_NEURONS = (nir.LIF, nir.CubaLIF, nir.IF)
SPIKING_NEURONS = (*RESETTING_NEURONS, nir.Threshold)
INTEGRATORS = (nir.LI, nir.CubaLI, nir.I)
NEURONS = (*SPIKING_NEURONS, *INTEGRATORS)
DEFAULT_DT = 1e-4  # seconds, in snnTorch and SpikingJelly
COMPLETE_DECAY = 0.999  # a decay above this counts as complete: no state carries over to the next step


class NeuronCoefficients(NamedTuple):
    """One step of a neuron. Each field is a scalar or has the shape of the node's parameters.

    current = (1 - current_decay) * current + gain * input
    voltage = (1 - voltage_decay) * voltage + current + drift
    """

    current_decay: Array
    voltage_decay: Array
    gain: Array
    drift: Array
    threshold: Array | None  # None for a neuron that never fires


def _compute_tau_over_resistance(tau: Any, resistance: Any, dt: float) -> Array:
    """Return `tau / resistance`, or `dt` if both are infinite, as snnTorch writes a neuron without leak."""
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.where(np.isinf(tau) & np.isinf(resistance), dt, np.divide(tau, resistance, dtype=float))


def _get_time_constant(node: Any) -> Any:
    return getattr(node, "tau", getattr(node, "tau_mem", 1.0))


def _compute_decay(tau: Any, dt: float) -> Array:
    """Return the decay per step, `dt / tau`. A negative `tau` (snnTorch's beta above 1) is clamped to no leak."""
    with np.errstate(divide="ignore"):
        decay: Array = np.divide(dt, tau, dtype=float).clip(0)
    if not (decay < 1.001).all():
        raise GraphError(f"a time constant of {np.min(tau):g} s is shorter than the step of {dt:g} s; correct --dt")
    return decay


def compute_neuron_coefficients(node: Any, dt: float) -> NeuronCoefficients:
    """Return the coefficients of a NIR neuron, `Threshold` or `Output` for a step of `dt` seconds."""
    one = np.ones(())
    threshold = getattr(node, "v_threshold", getattr(node, "threshold", None))
    threshold = None if threshold is None else np.asarray(threshold, float)
    if isinstance(node, nir.Threshold | nir.Output):
        return NeuronCoefficients(one, one, one, 0 * one, threshold)
    tau = _get_time_constant(node)
    gain = dt / _compute_tau_over_resistance(tau, node.r, dt)
    if isinstance(node, nir.IF | nir.I):
        return NeuronCoefficients(one, 0 * one, gain, 0 * one, threshold)
    voltage_decay = _compute_decay(tau, dt)
    drift = voltage_decay * node.v_leak
    if isinstance(node, nir.LIF | nir.LI):
        return NeuronCoefficients(one, voltage_decay, gain, drift, threshold)
    gain = gain * dt / _compute_tau_over_resistance(node.tau_syn, node.w_in, dt)
    return NeuronCoefficients(_compute_decay(node.tau_syn, dt), voltage_decay, gain, drift, threshold)


def _has_default_dt(node: Any) -> bool:
    """Return whether r = tau / `DEFAULT_DT`, as written by a library that adds a neuron's input unscaled."""
    implied_dt = _compute_tau_over_resistance(_get_time_constant(node), node.r, DEFAULT_DT)
    return np.allclose(implied_dt, DEFAULT_DT, rtol=1e-3, atol=0)


def infer_dt(nodes: Iterable[Any]) -> float:
    """Return the step in seconds, which NIR does not store, if every neuron's resistance implies it."""
    if all(_has_default_dt(node) for node in nodes if isinstance(node, (*RESETTING_NEURONS, *INTEGRATORS))):
        return DEFAULT_DT
    raise GraphError(
        "NIR does not store the time step; give the one it was exported with as --dt, in seconds. "
        "A graph from Sinabs counts time in steps, so needs --dt 1"
    )


def _is_float32(node: Any) -> bool:
    return np.asarray(node.v_threshold).dtype == np.float32


def has_snntorch_form(name: str, nodes: Mapping[str, Any]) -> bool:
    """Return whether the node `name` is a neuron as snnTorch exports it, with r = tau / 1e-4 in float32.

    SpikingJelly writes the same resistance in float64. So does snnTorch for a recurrent neuron, which is recognised by
    its node names, `lif` and `w_rec`.
    """
    node = nodes[name]
    if not isinstance(node, RESETTING_NEURONS) or not _has_default_dt(node):
        return False
    return _is_float32(node) or f"{name.removesuffix('lif')}w_rec" in nodes


def has_ambiguous_reset(name: str, nodes: Mapping[str, Any], dt: float) -> bool:
    """Return whether the node `name` has snnTorch's form, or Sinabs's: float32, with time in steps.

    Both subtract the threshold by default, but export every neuron as if it reset to 0.
    """
    has_sinabs_form = dt == 1 and isinstance(nodes[name], RESETTING_NEURONS) and _is_float32(nodes[name])
    return has_sinabs_form or has_snntorch_form(name, nodes)
