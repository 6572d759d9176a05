"""Which files of a data set are recordings, which are labels, and which are not used."""

import pytest
from PIL import Image

from sfod_lava.datasets.samples import DataSet
from sfod_lava.datasets.sources import find_sources
from sfod_lava.errors import InputError
from tests.support.labelled_sets import list_labels, write_pair, write_recording, write_text
from tests.support.recording_writers import V2E_HEADER

ROW = (200_000, 5, 5, 40, 40, 0)
EVENT_ROWS = "150000,2,3,1\n290000,4,5,0\n"


def list_names(root):
    return [entry.events_path.name for entry in DataSet(root).entries["test"]]


@pytest.mark.parametrize("names", [["a.bag"], ["raw/a.aedat"], ["drive.bag"], ["calibration.mat", "poses.mat"]])
def test_originals_beside_labelled_recordings_are_not_used(names, tmp_path):
    write_pair(tmp_path / "test", [ROW])
    for name in names:
        write_text(tmp_path / "test" / name, "")
    assert list_names(tmp_path) == ["a_td.dat"]


@pytest.mark.parametrize("suffix", [".csv", ".txt"])
def test_converted_recording_in_a_class_directory_replaces_its_original(suffix, tmp_path):
    for stem in "ab":
        write_text(tmp_path / f"test/wave/{stem}{suffix}", EVENT_ROWS)
    for name in ("wave/b.aedat", "clap/b.aedat"):
        write_text(tmp_path / "test" / name, "")
    assert list_names(tmp_path) == ["b.aedat", f"a{suffix}", f"b{suffix}"]


def test_labelled_matlab_file_among_other_recordings_is_used(tmp_path):
    for stem in "abc":
        write_pair(tmp_path / "test", [ROW], stem)
    (tmp_path / "test/c_td.dat").rename(tmp_path / "test/c.mat")
    assert list_names(tmp_path) == ["a_td.dat", "b_td.dat", "c.mat"]


def test_event_csv_with_the_name_of_a_label_file_is_a_recording(tmp_path):
    for name in ("hdr_boxes.csv", "poster.csv"):
        write_text(tmp_path / "test/indoor" / name, EVENT_ROWS)
    assert list_names(tmp_path) == ["hdr_boxes.csv", "poster.csv"]


def test_box_csv_of_four_columns_with_a_zero_is_not_a_recording(tmp_path):
    write_recording(tmp_path / "test/a.dat", 90_000)
    write_text(tmp_path / "test/a.csv", "x,y,w,h\n0,10,20,30\n")
    assert [label[2:] for label in list_labels(tmp_path)] == [(0, 10, 20, 40)]


def test_v2e_text_with_five_columns_is_paired_with_its_labels(tmp_path):
    write_text(tmp_path / "test/a.txt", V2E_HEADER + "0.15 2 3 1 1\n0.29 4 5 0 1\n")
    write_text(tmp_path / "test/a_bbox.csv", "t_ms,x,y,w,h\n200,1,2,3,4\n")
    assert list_names(tmp_path) == ["a.txt"]


def test_directory_of_matlab_files_beside_image_sources_is_not_a_set_of_cutouts(tmp_path):
    write_text(tmp_path / "photos/classes.txt", "car\n")
    write_text(tmp_path / "photos/train/a.txt", "0 0.5 0.5 0.2 0.2\n")
    Image.new("L", (64, 48)).save(tmp_path / "photos/train/a.png")
    write_text(tmp_path / "devkit/meta.mat", "")
    assert find_sources(tmp_path).cutout_directories == []


def test_one_label_file_for_several_recordings_is_named(tmp_path):
    for stem in "ab":
        write_text(tmp_path / f"test/{stem}.csv", EVENT_ROWS)
    write_text(tmp_path / "test/labels.csv", "file,t,x,y,w,h,class\na,200000,5,5,40,40,car\nb,200000,5,5,40,40,car\n")
    with pytest.raises(InputError, match=r"labels\.csv is the only label file for 2 recordings"):
        DataSet(tmp_path)


def test_list_of_classes_in_a_class_directory_is_not_a_box_file(tmp_path):
    for stem in "ab":
        write_text(tmp_path / f"test/wave/{stem}.csv", EVENT_ROWS)
    write_text(tmp_path / "test/wave/labels.csv", "file,class\na,wave\nb,wave\n")
    assert list_names(tmp_path) == ["a.csv", "b.csv"]
