"""A flipped bit in a stored file gives an error or the original values, never other values."""

import hashlib
import shutil
import struct
import zipfile
from dataclasses import replace

import h5py
import numpy as np
import pytest

from sfod_lava import api, netx
from sfod_lava.errors import InputError
from sfod_lava.files import get_bundled_directory
from sfod_lava.files.archive import open_archive, write_archive
from sfod_lava.files.digest import compute_checksum
from sfod_lava.netx.checksum import CHECKSUM_KEY
from tests.support.fuzzing import DETECTOR, STORED


def flip_bit(contents, offset, mask):
    corrupted = bytearray(contents)
    corrupted[offset] ^= mask
    return corrupted


@pytest.mark.parametrize("prefix", [b'"window_us":', b'"scales":[0.', b'"classes":["', b'"tra', b"CUB"])
def test_a_flipped_bit_in_netx_text_is_detected(prefix, tmp_path):
    path = tmp_path / "a.net"
    netx.save(DETECTOR, path)
    contents = path.read_bytes()
    path.write_bytes(flip_bit(contents, contents.index(prefix) + len(prefix), 2))
    with pytest.raises(InputError, match=r"a\.net is damaged.*checksum"):
        netx.load(path)


@pytest.mark.parametrize("path", sorted(get_bundled_directory("export").glob("*.net")), ids=lambda path: path.stem)
def test_a_flipped_bit_in_a_shipped_description_is_detected(path, tmp_path):
    contents = path.read_bytes()
    (tmp_path / "a.net").write_bytes(flip_bit(contents, contents.index(b'"window_us":') + 12, 2))
    with pytest.raises(InputError, match="is damaged"):
        netx.load(tmp_path / "a.net")


def test_an_edited_netx_file_loads_once_its_checksum_is_deleted(tmp_path):
    path = tmp_path / "a.net"
    netx.save(DETECTOR, path)
    with h5py.File(path, "r+") as file:
        file["layer/1/neuron/vThMant"][()] = 77
    with pytest.raises(InputError, match=CHECKSUM_KEY):
        netx.load(path)
    with h5py.File(path, "r+") as file:
        del file[CHECKSUM_KEY]
    assert netx.load(path).graph["a"].neuron.threshold == 77


def test_the_checksum_follows_its_specification():
    values = {"b/text": "é", "a": np.array([[1, -2]], np.int16), "c": np.array([b"conv"], "S10")}
    message = b'["a", [1, 2]]' + struct.pack("<2d", 1, -2) + b'["b/text", []]\xc3\xa9\0["c", [1]]conv\0'
    assert compute_checksum(values) == hashlib.sha256(message).digest()


def test_a_repeated_export_replaces_a_file_without_a_checksum_but_another_network_does_not(tmp_path):
    path = shutil.copy(STORED / "network-1.net", tmp_path / "a.net")
    network = netx.load(path)
    with pytest.raises(InputError, match="already holds something else"):
        netx.save(replace(network, classes=network.classes[::-1]), path)
    api.export(STORED / "checkpoint-1.npz", path)
    with h5py.File(path) as file:
        assert CHECKSUM_KEY in file


def test_no_flipped_bit_in_a_zip_directory_hides_or_renames_an_array(tmp_path):
    path = tmp_path / "a.npz"
    expected = {"model/a": [1, 2], "best/a": [3, 4]}
    write_archive(path, 1, "{}", expected, compress=False)
    contents = path.read_bytes()
    error_count = 0
    for offset in range(contents.index(b"PK\x01\x02"), len(contents)):
        for bit in range(8):
            path.write_bytes(flip_bit(contents, offset, 1 << bit))
            try:
                with open_archive(path, 1, "is damaged") as (_, arrays):
                    actual = {name: arrays[name].tolist() for name in arrays.files if name in expected}
            except InputError:
                error_count += 1
            else:
                assert actual == expected, (offset, bit)
    assert error_count > 500


def test_a_checkpoint_whose_directory_hides_its_best_weights_is_rejected(tmp_path):
    contents = (STORED / "checkpoint-1.npz").read_bytes()
    names = zipfile.ZipFile(STORED / "checkpoint-1.npz").namelist()
    last_averaged_name = [
        last_averaged_name for last_averaged_name in names if last_averaged_name.startswith("averaged/")
    ][-1]
    comment_length_offset = contents.rindex(last_averaged_name.encode()) - 13
    (tmp_path / "checkpoint.npz").write_bytes(flip_bit(contents, comment_length_offset, 128))
    with pytest.raises(InputError, match="damaged"):
        api.export(tmp_path, tmp_path / "a.net")
