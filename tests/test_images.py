"""Images as users save them give the same tensors as clean ones, or a message with the cause."""

import gzip
import io
import struct
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image

import boundprop as bp
from boundprop.io.images import Images, table

GREY = np.random.default_rng(0).integers(0, 256, (5, 1, 8, 8), np.uint8)
COLOUR = np.random.default_rng(1).integers(0, 256, (5, 3, 8, 8), np.uint8)
LABELS = np.array([0, 0, 1, 2, 2])


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def same(found, images=GREY, labels=LABELS):
    assert torch.equal(found[0].double(), (torch.from_numpy(images) / 255).double())
    assert found[1] is None if labels is None else found[1].tolist() == list(labels)


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def folder(tmp_path, images, convert=lambda picture: picture, names="012"):
    for n, (image, label) in enumerate(zip(images, LABELS, strict=True)):
        (place := tmp_path / "pictures" / names[label]).mkdir(parents=True, exist_ok=True)
        convert(Image.fromarray(image.transpose(1, 2, 0).squeeze())).save(place / f"{n}.PNG")
    return tmp_path / "pictures"


STORED = {
    "bytes": lambda x: x,
    "floats": lambda x: x.astype(np.float32) / 255,
    "big-endian": lambda x: (x.astype(np.float32) / 255).astype(">f8"),
    "floats to 255": lambda x: x.astype(np.float32),
    "int64": lambda x: x.astype(np.int64),
    "channels last": lambda x: x.transpose(0, 2, 3, 1),
    "no channel axis": np.squeeze,
    "fortran order": np.asfortranarray,
}


@pytest.mark.parametrize("stored", STORED)
@pytest.mark.parametrize("images", [GREY, COLOUR], ids=["grey", "colour"])
def test_arrays(images, stored):
    np.save("x.npy", STORED[stored](images))
    np.save("y.npy", LABELS[:, None])
    np.savez_compressed("data.npz", y=np.eye(3)[LABELS], x=STORED[stored](images))
    for shape in (None, images.shape[1:]):
        same(bp.read_images("x.npy", "y.npy", shape=shape), images)
        same(bp.read_images("data.npz", shape=shape), images)


def test_one_image_with_no_batch_axis():
    for stored in (COLOUR[0], COLOUR[0].transpose(1, 2, 0), np.asfortranarray(COLOUR[0])):
        np.save("x.npy", stored)
        same(bp.read_images("x.npy", 2, shape=(3, 8, 8)), COLOUR[:1], [2])
    np.save("x.npy", COLOUR[0])
    assert len(bp.read_images("x.npy", shape=(1, 8, 8))[0]) == 3
    with pytest.raises(bp.FormatError, match="one colour image or three grey"):
        bp.read_images("x.npy")


def test_idx_finds_its_labels(tmp_path):
    (tmp_path / "t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(GREY[:, 0])))
    (tmp_path / "t10k-labels-idx1-ubyte").write_bytes(idx(LABELS.astype(np.uint8)))
    same(bp.read_images("t10k-images-idx3-ubyte.gz"))
    same(bp.read_images("t10k-images-idx3-ubyte.gz", limit=2), GREY[:2], LABELS[:2])


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGB", "RGBA", "I;16"])
def test_grey_pictures_in_any_mode(tmp_path, mode):
    def convert(picture):
        deep = Image.fromarray(np.asarray(picture).astype(np.uint16) * 257)
        return deep if mode == "I;16" else picture.convert(mode)

    path = folder(tmp_path, GREY, convert)
    (path / ".DS_Store").touch()
    (path / "0" / "._0.PNG").touch()
    (path / "0" / "Thumbs.db").touch()
    same(bp.read_images(path, shape=(1, 8, 8)))
    same(bp.read_images(path, shape=(3, 8, 8)), GREY.repeat(3, 1))


def test_class_folders_and_label_files(tmp_path):
    path = folder(tmp_path, COLOUR, lambda picture: picture.convert("RGBA"), ["a", "b", "c"])
    same(bp.read_images(path), COLOUR)
    same(bp.read_images(path, classes=["c", "x", "a", "b"]), COLOUR, [2, 2, 3, 0, 0])
    same(bp.read_images(path / "b" / "2.PNG"), COLOUR[2:3], None)
    (tmp_path / "labels.csv").write_text("Labels of May\nlabel;note;file\n7;;1.PNG\n4;ok;0.PNG\n")
    same(bp.read_images(path / "a", "labels.csv"), COLOUR[:2], [4, 7])
    with pytest.raises(bp.FormatError, match=r"b/2\.PNG.*label 'b'"):
        bp.read_images(path, classes=["a", "c"])
    with pytest.raises(bp.FormatError, match="in colour"):
        bp.read_images(path, shape=(1, 8, 8))
    with pytest.raises(bp.FormatError, match=r"8, 8\), where \(3, 9, 8\)"):
        bp.read_images(path, shape=(3, 9, 8))


def test_a_photograph_is_upright_and_transparency_is_refused():
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (16, 8), "white").save("photo.jpg", exif=exif)
    assert bp.read_images("photo.jpg")[0].shape == (1, 3, 16, 8)
    Image.new("RGBA", (8, 8), (1, 2, 3, 4)).save("glass.png")
    with pytest.raises(bp.FormatError, match="transparent"):
        bp.read_images("glass.png")


def rows(images, cell=str, delimiter=","):
    flat = images.transpose(0, 2, 3, 1).reshape(len(images), -1)
    return [delimiter.join([str(y), *map(cell, x)]) for x, y in zip(flat, LABELS, strict=True)]


def comma(value):
    return repr(float(np.float32(value) / np.float32(255))).replace(".", ",")


NAMES = ",".join(f"p{k}" for k in range(64))
TABLES = {
    "plain": rows(GREY),
    "header": [f"label,{NAMES}", *rows(GREY)],
    "title and empty rows": ["Test images", "", f"Label,{NAMES}", ",,,", *rows(GREY), " "],
    "semicolons": ["sep=;", *rows(GREY, delimiter=";")],
    "decimal commas": rows(GREY, comma, ";"),
    "tabs": rows(GREY, delimiter="\t"),
    "spaces and a last comma": [row + "," for row in rows(GREY, delimiter=", ")],
    "quotes": rows(GREY, '"{}"'.format),
    "numbered header": [",".join(map(str, range(65))), *rows(GREY)],
    "index column": [f",label,{NAMES}", *(f"{n},{row}" for n, row in enumerate(rows(GREY)))],
    "columns reversed": [",".join(r.split(",")[::-1]) for r in (f"y,{NAMES}", *rows(GREY))],
    "label last": [f"{NAMES},class", *(f"{row[2:]},{row[0]}" for row in rows(GREY))],
}


@pytest.mark.parametrize("form", TABLES)
def test_tables(tmp_path, form):
    for ending, encoding in (("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r", "utf-8")):
        (tmp_path / "data.csv").write_bytes(ending.join(TABLES[form]).encode(encoding))
        same(bp.read_images("data.csv"))


def test_a_colour_table_has_its_channels_last_unless_told(tmp_path):
    (tmp_path / "data.csv.gz").write_bytes(gzip.compress("\n".join(rows(COLOUR)).encode()))
    same(bp.read_images("data.csv.gz"), COLOUR)
    planes = COLOUR.transpose(0, 2, 3, 1).reshape(COLOUR.shape)
    same(bp.read_images("data.csv.gz", channels="first"), planes)


def saved(save, *arrays, **named):
    save(buffer := io.BytesIO(), *arrays, **named)
    return buffer.getvalue()


def png(size):
    return saved(lambda buffer: Image.new("1", size).save(buffer, "PNG"))


REFUSALS = {
    "cut.npy": (saved(np.save, GREY)[:-9], "truncated"),
    "cut.npz": (saved(np.savez, images=GREY, labels=LABELS)[:-40], "not a zip"),
    "cut-idx3.gz": (gzip.compress(idx(GREY[:, 0]))[:-30], "ended before"),
    "cut.png": (png((300, 300))[:60], "truncated"),
    "cut.csv": ("\n".join(rows(GREY))[:-50].encode(), "line 5 has"),
    "huge.png": (png((3000, 3000)), "limit"),
    "huge-idx3": (struct.pack(">HBB3I", 0, 8, 3, 1, 2**16, 2**16), "limit"),
    "line.csv.gz": (gzip.compress(b"1," * table.LONGEST_LINE, 1), "limit"),
    "pickle.npy": (saved(np.save, np.array([{}, {}])), "object"),
    "nan.npy": (saved(np.save, np.where(GREY[3].max() == GREY, np.nan, 0)), "NaN"),
    "both.npz": (saved(np.savez, x_train=GREY, x_test=GREY, y_test=LABELS), "x_train"),
    "few.npz": (saved(np.savez, images=GREY, labels=LABELS[:4]), "4 labels for 5"),
    "cube.npy": (saved(np.save, COLOUR[:, :, :, :3]), "first or last"),
    "flat.npy": (saved(np.save, COLOUR.reshape(5, -1)), "first or last"),
    "typo.csv": ("\n".join(rows(GREY)).replace(",", ",x", 1).encode(), "line 1 holds 'x"),
    "label.csv": ("\n".join(rows(GREY)).replace("0,", "0.5,", 1).encode(), "label '0.5'"),
    "error.csv": (("#DIV/0!" + "\n".join(rows(GREY))[1:]).encode(), "label '#DIV/0!'"),
    "wide.csv": ("\n".join(rows(GREY)).encode("utf-16"), "UTF-8"),
    "empty.csv": (b"", "no row"),
    "notes.docx": (b"PK..", "not .npy"),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_refusals_name_the_file_and_the_cause(tmp_path, name):
    data, cause = REFUSALS[name]
    (tmp_path / name).write_bytes(data)
    with pytest.raises(bp.FormatError, match=cause) as caught:
        bp.read_images(name)
    assert name in str(caught.value) and "\n" not in str(caught.value)


def test_memory_does_not_grow_with_the_data_set():
    images = np.zeros((2000, 3, 32, 32), np.uint8)
    np.savez_compressed("data.npz", images=images, labels=np.zeros(2000, int))
    tracemalloc.start()
    count = sum(1 for _ in Images("data.npz"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 2000 and peak < images.nbytes / 8
