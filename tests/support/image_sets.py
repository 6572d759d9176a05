"""Small image data sets in each layout. An object is a textured rectangle on a grey background."""

import json

import cv2
import numpy as np
from PIL import Image

WIDTH = 160
HEIGHT = 120
CLASSES = ("car", "person")
OBJECTS = (("car", (16, 48, 96, 108)), ("person", (112, 12, 144, 96)))
VIDEO_SHIFT = 2  # pixels to the right in each frame


def draw_image(objects=OBJECTS, shift=0):
    pixels = np.full((HEIGHT, WIDTH), 128, np.uint8)
    blocks = np.random.default_rng(0).integers(0, 256, (HEIGHT // 4, WIDTH // 4), np.uint8)
    texture = blocks.repeat(4, 0).repeat(4, 1)
    for _, (left, top, right, bottom) in objects:
        pixels[top:bottom, left:right] = texture[top:bottom, left:right]
    return np.roll(pixels, shift, 1)


def write_file(path, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(contents, str):
        path.write_text(contents)
    else:
        Image.fromarray(contents).save(path)


def format_voc(objects=OBJECTS, difficult=()):
    entries = "".join(
        f"<object><name>{name}</name><difficult>{int(name in difficult)}</difficult><bndbox><xmin>{left}</xmin>"
        f"<ymin>{top}</ymin><xmax>{right}</xmax><ymax>{bottom}</ymax></bndbox></object>"
        for name, (left, top, right, bottom) in objects
    )
    return f"<annotation><size><width>{WIDTH}</width><height>{HEIGHT}</height></size>{entries}</annotation>"


def write_voc(root, counts, objects=OBJECTS, difficult=()):
    for split, count in counts.items():
        names = [f"{split}{index}" for index in range(count)]
        write_file(root / f"ImageSets/Main/{split}.txt", "\n".join(names))
        for name in names:
            write_file(root / f"JPEGImages/{name}.png", draw_image(objects))
            write_file(root / f"Annotations/{name}.xml", format_voc(objects, difficult))
    return root


def write_yolo(root, counts):
    write_file(root / "data.yaml", "names:\n  0: Car\n  1: person\n")
    lines = [
        f"{CLASSES.index(name)} {(left + right) / 2 / WIDTH} {(top + bottom) / 2 / HEIGHT} "
        f"{(right - left) / WIDTH} {(bottom - top) / HEIGHT}"
        for name, (left, top, right, bottom) in OBJECTS
    ]
    for split, count in counts.items():
        for index in range(count):
            write_file(root / f"images/{split}/{index}.png", draw_image())
            write_file(root / f"labels/{split}/{index}.txt", "\n".join(lines))
    return root


def write_coco(root, counts, crowds=()):
    for split, count in counts.items():
        images = [
            {"id": index, "file_name": f"{index}.png", "width": WIDTH, "height": HEIGHT} for index in range(count)
        ]
        annotations = [
            {
                "image_id": index,
                "category_id": 3 + CLASSES.index(name),
                "bbox": [left, top, right - left, bottom - top],
                "iscrowd": int(name in crowds),
            }
            for index in range(count)
            for name, (left, top, right, bottom) in OBJECTS
        ]
        categories = [{"id": 3 + index, "name": name} for index, name in enumerate(CLASSES)]
        document = {"images": images, "annotations": annotations, "categories": categories}
        write_file(root / f"annotations/instances_{split}2017.json", json.dumps(document))
        for index in range(count):
            write_file(root / f"{split}2017/{index}.png", draw_image())
    return root


def write_mot(root, counts, shift=0, as_video=False):
    for split, count in counts.items():
        directory = root / split / "sequence"
        rows = [
            f"{index + 1},{track},{left + index * shift + 1},{top + 1},{right - left},{bottom - top},"
            + ("0,3,1" if name == "car" else "1,1,1")
            for track, (name, (left, top, right, bottom)) in enumerate(OBJECTS)
            for index in range(count)
        ]
        write_file(directory / "gt/gt.txt", "\n".join(rows))
        frames = [draw_image(shift=index * shift) for index in range(count)]
        if as_video:
            codec = cv2.VideoWriter.fourcc(*"MJPG")
            writer = cv2.VideoWriter(str(directory / "video.avi"), codec, 25, (WIDTH, HEIGHT), False)
            for frame in frames:
                writer.write(frame)
            writer.release()
        else:
            for index, frame in enumerate(frames):
                write_file(directory / f"img1/{index + 1:06}.png", frame)
    return root
