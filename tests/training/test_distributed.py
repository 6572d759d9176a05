"""Training and evaluation in two processes that communicate over the loopback interface."""

import json
import os
import socket
import subprocess
import sys

import pytest
import torch

from sfod_lava import api
from sfod_lava.datasets.samples import DataSet
from sfod_lava.events import Size
from sfod_lava.events.generated import generate_dataset
from sfod_lava.models.untrained import create_seeded_model
from sfod_lava.training.batches import RecordingBatches
from sfod_lava.training.checkpoint import Checkpoint
from sfod_lava.training.losses import compute_ssd_loss

TRAINING_SCRIPT = """
import os, sys, torch
from sfod_lava import api
from sfod_lava.training.module import TrainingModule

def save_weights(module, *_):
    torch.save(module.model.state_dict(), f"{sys.argv[2]}/rank{os.environ['RANK']}-step{module.checkpoint.step}.pt")

TrainingModule.on_train_batch_start = TrainingModule.on_train_end = save_weights
def save_gradients(module):
    gradients = {name: value.grad for name, value in module.model.named_parameters() if value.requires_grad}
    torch.save(gradients, f"{sys.argv[2]}/gradients{module.checkpoint.step}.pt")

TrainingModule.on_after_backward = save_gradients
api.train(sys.argv[1], sys.argv[2])
"""


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def launch_torchrun(*arguments):
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={find_free_port()}",
    ]
    run = subprocess.run([sys.executable, *launcher, *map(str, arguments)], capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    return run.stdout


def launch_srun(*arguments):
    """Run Python with `arguments` in two processes, with the environment variables that srun sets."""
    environment = {
        "SLURM_NTASKS": "2",
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_NUM_NODES": "1",
        "SLURM_NODELIST": "127.0.0.1",
    }
    environment |= {"SLURM_NODEID": "0", "SLURM_NTASKS_PER_NODE": "2", "MASTER_PORT": find_free_port()}
    tasks = [
        subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env=os.environ | environment | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    output = "".join(task.communicate(timeout=300)[0] for task in tasks)
    assert [task.returncode for task in tasks] == [0, 0]
    return output


def test_two_processes_train_one_network_with_full_batch_statistics(small_recipe, scenes, tmp_path):
    (tmp_path / "train.py").write_text(TRAINING_SCRIPT)
    launch_torchrun(tmp_path / "train.py", small_recipe, tmp_path)
    saved = Checkpoint.load_file(tmp_path / "checkpoint.npz")
    for rank in "01":
        torch.testing.assert_close(
            torch.load(tmp_path / f"rank{rank}-step6.pt"), saved.model.state_dict(), rtol=0, atol=0
        )

    recipe = saved.recipe
    encoder = saved.recipe.model.encoder
    reference_model = create_seeded_model(recipe.model, recipe.seed)
    batches = RecordingBatches(
        DataSet(scenes).list_samples("train", encoder, recipe.model.classes), encoder, recipe.training, 0
    )
    batch = batches.prepare_batch(*batches[0])
    compute_ssd_loss(reference_model.anchors, *reference_model(batch.spikes), batch.labels).backward()
    gradients = torch.load(tmp_path / "gradients0.pt")
    actual = torch.cat([gradient.flatten() for gradient in gradients.values()])
    expected = torch.cat([reference_model.get_parameter(name).grad.flatten() for name in gradients])
    assert (actual - expected).norm() < 0.01 * expected.norm()
    distributed_state = torch.load(tmp_path / "rank1-step1.pt")
    statistics = {name: value for name, value in reference_model.state_dict().items() if "running" in name}
    assert all(value.any() for value in statistics.values())
    torch.testing.assert_close({name: distributed_state[name] for name in statistics}, statistics)


@pytest.mark.parametrize("launch", [launch_torchrun, launch_srun])
def test_two_processes_give_the_same_scores_and_counts_as_one(launch, finished_run, tmp_path):
    data = generate_dataset(tmp_path / "data", {"test": 45}, Size(128, 96))  # three batches
    expected = api.evaluate(finished_run.network, data)
    actual = json.loads(launch("-m", "sfod_lava", "evaluate", finished_run.network, data, "--json"))
    assert expected.scores["map50"] > 0
    fields = dict(vars(expected))
    del fields["precision_curves"]  # the command does not print them
    flattened = fields.pop("scores") | fields.pop("tables")
    assert actual == fields | flattened
    assert expected.samples == 135
