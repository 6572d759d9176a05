"""The GPU training kernels against the reference backend: on a GPU if there is one, else under Triton's interpreter."""

import copy

import pytest
import torch

from sfod_lava import api
from sfod_lava.engines.gpu import get_gpu_device
from sfod_lava.kernels.gpu import training_pass
from sfod_lava.kernels.gpu.training import run_layer_forward
from sfod_lava.models.connectivity import TopologyBuilder
from sfod_lava.models.spiking_module import SpikingModule
from sfod_lava.models.untrained import create_seeded_model
from sfod_lava.training import trainer
from sfod_lava.training.batches import Batch, RecordingBatches
from sfod_lava.training.checkpoint import Checkpoint
from sfod_lava.training.labels import PADDING
from sfod_lava.training.objective import Objective
from sfod_lava.training.optimizers import create_optimizer
from sfod_lava.training.update import WARMUP_STEPS, CudaGraphUpdater
from tests.support.cross_compile import build_command, compile_launches, run_in_subprocess
from tests.training.test_distributed import launch_torchrun

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA graphs need a GPU")


def build_dense_block(builder):
    """Add widths that are not multiples of 8, both kinds of pooling, and a concatenation as the output."""
    stem = builder.add_conv("stem", builder.input, 6, kernel=3, stride=2)
    pooled = builder.add_downsampling("pool", stem, kernel=3, padding=1)
    grown = builder.add_conv("grown", pooled, 10, kernel=3)
    joined = builder.add_concat("joined", [pooled, grown])
    halved = builder.add_downsampling("halved", builder.add_conv("transition", joined, 40), kernel=2)
    return [builder.add_concat("all", [pooled, grown, builder.add_conv("last", joined, 3)]), halved]


def build_pyramid(builder):
    """Add transposed convolutions that are cropped and extended, a residual sum, and a strided 1x1."""
    fine = builder.add_conv("fine", builder.input, 8, kernel=3, stride=2)
    coarse = builder.add_conv("coarse", fine, 5, stride=2)
    size = builder.get_shape(fine)[1:]
    doubled = builder.add_upsampling("doubled", coarse, (4, 4), 2, size)
    tripled = builder.add_upsampling("tripled", coarse, (4, 5), 3, size)
    squeezed = builder.add_conv("squeezed", builder.add_concat("fused", [tripled, fine, doubled]), 12)
    total = builder.add_sum("total", [squeezed, builder.add_conv("residual", squeezed, 12, kernel=3)])
    return [builder.add_conv("output", total, 9, kernel=3, stride=2)]


def create_module(build):
    """Return a module with the topology that `build` adds, and the names of its outputs."""
    torch.manual_seed(0)
    builder = TopologyBuilder((4, 13, 18))
    outputs = build(builder)
    module = SpikingModule(builder)
    with torch.no_grad():
        for block in module.blocks.values():
            block.norm_weight.uniform_(1.5, 2.5)
            block.norm_bias.uniform_(-0.2, 0.2)
            block.leak.uniform_(-1, 1)
    return module, outputs


def create_spikes(sample_count=2):
    return (torch.rand(sample_count, 4, 13, 18, 3, generator=torch.Generator().manual_seed(1)) < 0.3).to(torch.uint8)


def compute_gradients(module, backend, spikes, outputs, per_step):
    with module.use_backend(backend):
        rates, activity = module.compute_rates(spikes, outputs, per_step)
    rates = [level.cpu() for level in rates]
    weights = [torch.randn(level.shape, generator=torch.Generator().manual_seed(2)) for level in rates]
    loss = sum((level * weight).sum() for level, weight in zip(rates, weights, strict=True)) + 100 * activity.cpu()
    loss.backward()
    gradients = {name: value.grad.cpu() for name, value in module.named_parameters() if value.requires_grad}
    return rates, activity.cpu(), gradients


@pytest.mark.parametrize(
    ("build", "per_step", "training"),
    [(build_dense_block, False, True), (build_pyramid, True, True), (build_dense_block, True, False)],
)
def test_kernels_match_the_reference_spikes_gradients_and_statistics(build, per_step, training):
    device = get_gpu_device()
    reference, outputs = create_module(build)
    spikes = create_spikes()
    reference(spikes)  # updates the running statistics
    reference.train(training)
    fused = copy.deepcopy(reference).to(device)
    expected_rates, expected_activity, expected = compute_gradients(reference, "reference", spikes, outputs, per_step)
    actual_rates, actual_activity, actual = compute_gradients(fused, "gpu", spikes.to(device), outputs, per_step)
    assert all(0.02 < level.mean() < 0.8 for level in expected_rates)
    torch.testing.assert_close(actual_rates, expected_rates, rtol=0, atol=1e-6)
    torch.testing.assert_close(actual_activity, expected_activity)
    torch.testing.assert_close(fused.state_dict(), reference.state_dict(), check_device=False)
    tolerance = 2**-5 if device.type == "cuda" else 1e-4  # bfloat16 gradients, or float32 ones
    leak_scale = max(abs(gradient) for gradient in expected.values() if not gradient.ndim)  # a leak's sum cancels
    for name, gradient in expected.items():
        scale = gradient.abs().max() if gradient.ndim else leak_scale
        assert scale > 0, name
        assert (actual[name] - gradient).abs().max() < tolerance * scale, name


def build_pooled_pair(builder):
    pooled = builder.add_downsampling("pool", builder.add_conv("stem", builder.input, 8, kernel=3, stride=2), kernel=2)
    return [builder.add_conv("output", pooled, 8, kernel=3)]


def check_compiled_kernels():
    module, outputs = create_module(build_pooled_pair)
    for capability in (80, 90):
        kernels = compile_launches(
            lambda: compute_gradients(module, "gpu", create_spikes(), outputs, False), capability
        )
        # The input; a pooling's two; each block's seven, except the input gradient of the first.
        assert len(kernels) == 1 + 2 + 2 * 7 - 1
        assembly = {kernel.name: kernel.asm["ptx"] for kernel in kernels}
        for name in ("run_layer_forward", "compute_input_gradient", "compute_weight_gradient"):
            assert "f32.bf16.bf16" in assembly[name], name  # a tensor-core product
            assert "cp.async.cg" in assembly[name], name  # which copies 16 bytes
        assert ("wgmma" in assembly["compute_weight_gradient"]) == (capability == 90)


def test_kernels_compile_to_tensor_core_products_and_vector_loads():
    """The interpreter accepts code that the compiler does not."""
    run_in_subprocess(check_compiled_kernels)


def check_distributed_gradients():
    """Give two processes unequal shards of a batch, and check that their gradients sum to the full batch's."""
    reference, outputs = create_module(build_pooled_pair)
    fused = copy.deepcopy(reference)
    spikes = create_spikes(3)
    with reference.use_backend("reference"):
        reference.compute_rates(spikes, outputs)[0][0].square().sum().backward()
    device = get_gpu_device()
    torch.distributed.init_process_group("gloo")
    shard = spikes[torch.distributed.get_rank() :: 2]
    with fused.to(device).use_backend("gpu"):
        fused.compute_rates(shard.to(device), outputs)[0][0].square().sum().backward()
    torch.testing.assert_close(fused.state_dict(), reference.state_dict(), check_device=False)
    for name in ("stem", "output"):
        actual = fused.get_block(name).synapse.weight.grad.cpu()
        expected = reference.get_block(name).synapse.weight.grad
        torch.distributed.all_reduce(actual)
        assert (actual - expected).norm() < 0.02 * expected.norm()
    torch.distributed.destroy_process_group()


def test_distributed_processes_use_the_statistics_of_the_full_batch():
    launch_torchrun("--no-python", *build_command(check_distributed_gradients))


def create_objective(recipe_path, device, optimizer):
    recipe = api.load_recipe(recipe_path, [f"training.optimizer={optimizer}", "training.operations_penalty=1"])
    encoder = recipe.model.encoder
    objective = Objective(create_seeded_model(recipe.model, 0), recipe.training).to(device)
    windows = torch.rand(4, encoder.steps, *encoder.shape, generator=torch.Generator().manual_seed(0)) < 0.1
    labels = torch.tensor([[10, 20, 50, 60, 1], [0, 0, 0, 0, PADDING]], dtype=torch.float32).repeat(4, 1, 1)
    batch = Batch(windows.to(torch.uint8).permute(0, 2, 3, 4, 1).to(device), labels.to(device))
    return objective, recipe.training, batch


def test_a_step_reads_no_value_on_the_host(small_recipe, monkeypatch):
    """Meta tensors have no values, so any host synchronisation would raise."""
    monkeypatch.setattr(type(run_layer_forward), "run", lambda *_, **__: None)
    objective, _, batch = create_objective(small_recipe, "meta", "adamw")
    objective(*batch).total_loss.backward()
    assert all(parameter.grad is not None for parameter in objective.parameters() if parameter.requires_grad)


@requires_gpu
@pytest.mark.parametrize("optimizer", ["adamw", "muon", "sgd"])
def test_a_replayed_step_learns_and_never_waits_for_the_gpu(optimizer, small_recipe):
    objective, training, batch = create_objective(small_recipe, "cuda", optimizer)
    tensors = (batch.spikes, batch.labels)
    updater = CudaGraphUpdater(objective, create_optimizer(objective, training), training.clip_norm, Batch)
    first_metrics, *_ = [updater.run_step(tensors, 0.01) for _ in range(WARMUP_STEPS + 1)]
    assert updater.is_capturable
    torch.cuda.set_sync_debug_mode("error")
    try:
        last_metrics = [updater.run_step(tensors, 0.01) for _ in range(60)][-1]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert last_metrics[0] < 0.7 * first_metrics[0]
    parameters = copy.deepcopy(dict(objective.named_parameters()))
    updater.run_step(tensors, 0)
    torch.testing.assert_close(dict(objective.named_parameters()), parameters, rtol=0, atol=0)


@requires_gpu
def test_a_gpu_training_resumes_and_exports_its_spikes(small_recipe, tmp_path, monkeypatch):
    recipe = api.load_recipe(small_recipe, ["training={epochs=6, optimizer='muon', average=0.9}"])
    get_batch = RecordingBatches.__getitem__
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(trainer, "SAVE_SECONDS", 0)
        patch.setattr(
            RecordingBatches, "__getitem__", lambda batches, step: 1 / 0 if step == 9 else get_batch(batches, step)
        )
        api.train(recipe, tmp_path, device="gpu")
    assert WARMUP_STEPS < Checkpoint.load_file(tmp_path).step < 10
    trained = api.train(recipe, tmp_path, device="gpu")
    assert trained.steps == 18
    assert Checkpoint.load_file(tmp_path).optimizer["0/step"] == 18
    network = api.export(trained.checkpoint, tmp_path / "network.net")
    assert api.verify(network, trained.data, model=Checkpoint.load_file(tmp_path, use_best=True).model.cuda()).passed


@requires_gpu
def test_every_candidate_tile_gives_the_same_spikes_and_gradients(monkeypatch):
    module, outputs = create_module(build_pyramid)
    spikes = create_spikes().cuda()
    expected = compute_gradients(copy.deepcopy(module).cuda(), "gpu", spikes, outputs, False)
    select_fastest_tiles = training_pass.select_fastest_tiles
    monkeypatch.setattr(training_pass, "MIN_TUNED_MACS", 0)
    for index in range(max(len(product.candidates) for product in training_pass.PRODUCTS)):

        def select_one_tile(name, launches, candidates, index=index):
            select_fastest_tiles(name, launches, candidates)
            return dict.fromkeys(launches, candidates[index % len(candidates)])

        monkeypatch.setattr(training_pass, "select_fastest_tiles", select_one_tile)
        rates, _, gradients = compute_gradients(copy.deepcopy(module).cuda(), "gpu", spikes, outputs, False)
        torch.testing.assert_close(rates, expected[0], rtol=0, atol=0)
        for name, gradient in expected[2].items():
            if gradient.ndim:
                assert (gradients[name] - gradient).norm() < 0.02 * gradient.norm(), (index, name)
