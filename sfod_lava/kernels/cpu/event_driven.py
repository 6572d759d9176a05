"""An event-driven implementation of the stepwise layers, which the fused int8 kernels do not support.

Each input spike adds its weights to its target neurons. The neuron update is `dynamics.update_neurons`, compiled.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numba.extending import register_jitable

from sfod_lava.graph.geometry import compute_tap_positions, convert_to_convolution
from sfod_lava.graph.nodes import CONV_BITS, DENSE_BITS, Array, Dense, Direct, Layer, Shape
from sfod_lava.kernels.cpu import lanes
from sfod_lava.kernels.cpu.jit import inlined, kernel
from sfod_lava.kernels.cpu.lanes import LANES
from sfod_lava.kernels.cpu.threads import run_in_threads
from sfod_lava.kernels.dynamics import CUBA, LayerState, apply_decay, get_neuron_constants, update_neurons, wrap_signed

MIN_PARALLEL_WORK = 1 << 20  # neuron updates; less work than this runs on one thread
SYNAPSES_PER_UPDATE = 64  # synapses that take as long as one neuron update

for _function in (update_neurons, apply_decay, wrap_signed):
    register_jitable(forceinline=True)(_function)


def is_supported(layer: Layer) -> bool:
    """Return whether all the synapses of each neuron have the same delay, as in every layer that SLAYER trains."""
    delays = layer.synapse.delay
    return delays is None or bool((delays == delays[:, :1]).all())


class EventDrivenLayer:
    """Runs a supported `layer`, whose source has `source_shape`, on up to `thread_count` threads."""

    def __init__(self, layer: Layer, source_shape: Shape, thread_count: int) -> None:
        self._thread_count = thread_count
        self._layer = layer
        synapse = layer.synapse
        is_dense = isinstance(synapse, Dense)
        self._source_shape = (int(np.prod(source_shape)), 1, 1) if is_dense else source_shape
        convolution = convert_to_convolution(synapse, self._source_shape)
        self._target_positions = tuple(
            _invert_positions(
                compute_tap_positions(convolution, axis, layer.shape[1 + axis]), self._source_shape[1 + axis]
            )
            for axis in (0, 1)
        )
        # (group, input, y, x, output), with each group's outputs padded to a multiple of LANES.
        grouped = np.moveaxis(convolution.weight.reshape(convolution.groups, -1, *convolution.weight.shape[1:]), 1, -1)
        self._weights = np.pad(grouped.astype(np.int32), [(0, 0)] * 4 + [(0, -grouped.shape[-1] % LANES)]).copy("C")
        groups, group_members = np.divmod(np.arange(layer.shape[0]), grouped.shape[-1])
        sum_indices = groups * self._weights.shape[-1] + group_members
        delays = np.zeros((1, 1), int) if synapse.delay is None else synapse.delay
        channel_delays = np.broadcast_to(delays[:, 0], layer.shape[0]).astype(np.int64)
        self._output_constants = (sum_indices, channel_delays, DENSE_BITS if is_dense else CONV_BITS)
        recurrent = synapse.recurrent if isinstance(synapse, Dense) else None
        self._recurrent = np.zeros((0, 0), np.int64) if recurrent is None else recurrent.T.astype(np.int64, order="C")
        self._neuron_constants = get_neuron_constants(layer)

    def __call__(self, inputs: Array, state: LayerState, reset_mask: Array, bias: Array) -> tuple[Array, LayerState]:
        """Return the spikes and the final state. Arguments and results are those of `engines.reference.run_layer`."""
        layer = self._layer
        sample_count, step_count = inputs.shape[:2]
        max_delay = state.in_flight.shape[1]
        flat_shape = (layer.shape[0], layer.shape[1] * layer.shape[2])
        synaptic_input = np.zeros((sample_count, step_count + max_delay, *flat_shape), np.int64)
        synaptic_input[:, :max_delay] = state.in_flight.reshape(sample_count, max_delay, *flat_shape)
        current = state.current.astype(np.int64, order="C")
        voltage = state.voltage.astype(np.int64, order="C")
        biases = np.empty((sample_count, *layer.shape), np.int32)
        biases[:] = bias if bias.ndim > 1 else bias[:, None, None]
        spikes = np.empty((sample_count, step_count, *flat_shape), np.int32)
        for sample in range(sample_count):
            self._add_synaptic_input(inputs[sample], synaptic_input[sample])
            neurons = tuple(array[sample].reshape(flat_shape) for array in (current, voltage, biases))
            arguments = (neurons, synaptic_input[sample], reset_mask, self._recurrent, spikes[sample])
            parallel_work = 0 if len(self._recurrent) else spikes[sample].size  # recurrence couples the channels
            self._run_ranges(partial(_run_neurons, self._neuron_constants, *arguments), layer.shape[0], parallel_work)
        in_flight = synaptic_input[:, step_count:].reshape(sample_count, max_delay, *layer.shape)
        spikes = spikes.reshape(sample_count, step_count, *layer.shape)
        return spikes.astype(np.int32 if layer.graded else np.uint8, copy=False), LayerState(
            current, voltage, in_flight
        )

    def _add_synaptic_input(self, inputs: Array, synaptic_input: Array) -> None:
        """Add one sample's weighted (T, C, H, W) `inputs` to its (T + max delay, C, H * W) `synaptic_input`."""
        if isinstance(self._layer.synapse, Direct):
            synaptic_input[:] = inputs.reshape(synaptic_input.shape)
            return
        values = np.ascontiguousarray(inputs, np.int32).reshape(len(inputs), *self._source_shape)
        work = synaptic_input.size * self._layer.synapse.weight[0].size // SYNAPSES_PER_UPDATE
        self._run_ranges(partial(self._propagate_steps, values, synaptic_input), len(values), work)

    def _propagate_steps(self, values: Array, synaptic_input: Array, first_step: int, stop_step: int) -> None:
        sums = np.zeros((*self._layer.shape[1:], len(self._weights) * self._weights.shape[-1]), np.int32)
        events = np.empty((2, self._source_shape[0]), np.int32)
        _propagate_spikes(
            values[first_step:stop_step],
            self._target_positions,
            self._weights,
            events,
            sums,
            self._output_constants,
            synaptic_input[first_step:],
        )

    def _run_ranges(self, function: Callable[[int, int], None], count: int, work: int) -> None:
        """Call `function(start, stop)` on ranges that cover `count` items, in parallel if `work` is large enough."""
        thread_count = self._thread_count if work >= MIN_PARALLEL_WORK else 1
        bounds = [count * thread // thread_count for thread in range(thread_count + 1)]
        run_in_threads(lambda thread: function(bounds[thread], bounds[thread + 1]), thread_count)


def _invert_positions(input_positions: Array, input_size: int) -> Array:
    """Invert (outputs, taps) `input_positions`: return the (inputs, taps) output positions, with -1 for none."""
    outputs, taps = np.nonzero((input_positions >= 0) & (input_positions < input_size))
    output_positions = np.full((input_size, input_positions.shape[1]), -1, np.int64)
    output_positions[input_positions[outputs, taps], taps] = outputs
    return output_positions


@inlined
def _scatter_events(
    rows: Array, columns: Array, weights: Array, events: Array, event_count: int, sums: Array, group_offset: int
) -> None:
    """Add one pixel's weighted `events` to `sums` through each tap, accumulating in registers."""
    output_count = weights.shape[4]
    for tap_y in range(len(rows)):
        for tap_x in range(len(columns)):
            if rows[tap_y] >= 0 and columns[tap_x] >= 0:
                target = (rows[tap_y] * sums.shape[1] + columns[tap_x]) * sums.shape[2] + group_offset
                tap_offset = (tap_y * len(columns) + tap_x) * output_count
                for lane in range(0, output_count, LANES):
                    total = lanes.load_vector(sums, target + lane)
                    for event in range(event_count):
                        weight = lanes.load_vector(weights, events[0, event] + tap_offset + lane)
                        total = total + weight * events[1, event]
                    lanes.store_vector(sums, target + lane, total)


@kernel
def _propagate_spikes(
    values: Array,
    target_positions: Any,
    weights: Array,
    events: Array,
    sums: Array,
    output_constants: Any,
    synaptic_input: Array,
) -> None:
    """Add the weighted (T, C, H, W) `values` to `synaptic_input`, at each channel's delay.

    `events` is scratch for the weight offsets and the values of one pixel's nonzero channels. `sums` is zeroed
    (H, W, padded channels) scratch for one step.
    """
    rows, columns = target_positions
    sum_indices, delays, bit_count = output_constants
    group_count, group_size, kernel_height, kernel_width, output_count = weights.shape
    for step in range(len(values)):
        for y in range(values.shape[2]):
            for x in range(values.shape[3]):
                for group in range(group_count):
                    event_count = 0
                    pixel = values[step, group * group_size : (group + 1) * group_size, y, x]
                    for member in range(group_size):
                        value = pixel[member]
                        index = np.uintp(event_count)
                        events[0, index] = (group * group_size + member) * kernel_height * kernel_width * output_count
                        events[1, index] = value
                        event_count += value != 0
                    if event_count:
                        _scatter_events(rows[y], columns[x], weights, events, event_count, sums, group * output_count)
        for y in range(sums.shape[0]):
            for channel in range(len(sum_indices)):
                target_row = synaptic_input[step + delays[channel], channel, y * sums.shape[1] :]
                row_sums = sums[y, :, sum_indices[channel]]
                for x in range(len(row_sums)):
                    target_row[x] += wrap_signed(np.int64(row_sums[x]), bit_count)
        for lane in range(0, sums.size, LANES):
            lanes.store_vector(sums, lane, lanes.create_zeros())


@kernel
def _run_neurons(
    constants: Any,
    neurons: Any,
    synaptic_input: Array,
    reset_mask: Array,
    recurrent: Array,
    spikes: Array,
    first_channel: int,
    stop_channel: int,
) -> None:
    """Fill a range of channels of the (T, C, H * W) `spikes`, and update the current and voltage in `neurons`."""
    layer_constants, current_decays, voltage_decays = constants
    current, voltage, bias = neurons
    for step in range(len(spikes)):
        state_factor = 0 if reset_mask[step] and layer_constants[0] == CUBA else 1
        for channel in range(first_channel, stop_channel):
            for pixel in range(current.shape[1]):
                current[channel, pixel], voltage[channel, pixel], spikes[step, channel, pixel] = update_neurons(
                    layer_constants,
                    current_decays[channel],
                    voltage_decays[channel],
                    current[channel, pixel] * state_factor,
                    voltage[channel, pixel] * state_factor,
                    synaptic_input[step, channel, pixel],
                    np.int64(bias[channel, pixel]),
                )
        for channel in range(len(recurrent)):
            if spikes[step, channel, 0]:
                for target in range(len(recurrent)):
                    synaptic_input[step + 1, target, 0] += recurrent[channel, target]
