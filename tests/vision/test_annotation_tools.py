"""The labelling tools' own files: one scene in each format, and outlines against Pillow's."""

import base64
import io
import itertools
import json
import math
import pickle

import numpy as np
import pytest
from PIL import Image, ImageDraw

import flash_data as fd
from flash_data.vision import Annotated
from flash_data.vision.sources.tool_formats import tool_of
from tests.vision.test_secrets import SECRET, guarded, urls

SIZE = (64, 48)
BOXES = {"a b.jpg": [("dog", 4, 6, 20, 30), ("cät", 30, 10, 60, 40)], "b.JPG": [("dog", 1, 2, 9, 8)]}
TRIANGLE = [[10, 10], [40, 12], [20, 40]]


def put(root, files):
    """None stands for a photo."""
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.new("RGB", SIZE).save(root / name)
        else:
            (root / name).write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return root


def labelme(*shapes, image="a.jpg", **more):
    rows = [
        {"label": label, "shape_type": kind, "points": at, **dict(own)} for label, kind, at, *own in shapes
    ]
    return {"shapes": rows, "imagePath": image, "imageWidth": 64, "imageHeight": 48, **more}


def via(*regions, image="a.jpg"):
    rows = [{"shape_attributes": shape, "region_attributes": attributes} for shape, attributes in regions]
    return {f"{image}123": {"filename": image, "size": 123, "regions": rows, "file_attributes": {}}}


def rect(left=1, top=2, right=9, bottom=8):
    return {"name": "rect", "x": left, "y": top, "width": right - left, "height": bottom - top}


def cvat(images, labels=()):
    declared = "".join(f"<label><name>{name}</name></label>" for name in labels)
    body = "".join(
        f'<image {named} width="64" height="48">{shapes}</image>' for named, shapes in images.items()
    )
    meta = f"<version>1.1</version><meta><job><labels>{declared}</labels></job></meta>"
    return f"<annotations>{meta}{body}</annotations>"


def cvat_box(label, *sides, more=""):
    return '<box label="{}" xtl="{}" ytl="{}" xbr="{}" ybr="{}" {}/>'.format(label, *sides, more)


def vott(name, boxes):
    regions = [
        {
            "type": "RECTANGLE",
            "tags": [n],
            "boundingBox": {"left": a, "top": b, "width": c - a, "height": d - b},
        }
        for n, a, b, c, d in boxes
    ]
    asset = {"format": "jpg", "name": name.replace(" ", "%20"), "size": {"width": 64, "height": 48}}
    return {"asset": asset, "regions": regions}


def create_ml(name, boxes):
    found = [
        {"label": n, "coordinates": {"x": (a + c) / 2, "y": (b + d) / 2, "width": c - a, "height": d - b}}
        for n, a, b, c, d in boxes
    ]
    return {"image": name, "annotations": found}


def table(header, row):
    return "\r\n".join([header, *(row(name, *box) for name, own in BOXES.items() for box in own)])


def via_row(name, label, *sides):
    cells = (json.dumps(value).replace('"', '""') for value in (rect(*sides), {"animal": label}))
    return '{},1,"{{}}",1,0,"{}","{}"'.format(name, *cells)


def each(write):
    return {name[:-4] + ".JSON": write(name, own) for name, own in BOXES.items()}


VIA = {}
for name, own in BOXES.items():
    VIA |= via(*((rect(*box), {"animal": label, "note": ""}) for label, *box in own), image=name)
VIA_HEADER = (
    "#filename,file_size,file_attributes,region_count,region_id,region_shape_attributes,region_attributes"
)
EXPORTS = {
    "labelme": each(
        lambda name, own: labelme(*((n, "rectangle", [[c, b], [a, d]]) for n, a, b, c, d in own), image=name)
    ),
    "labelme, renamed and with the image first": each(
        lambda _, own: (
            {"imageData": "A" * 300_000}
            | labelme(
                *((n, "rectangle", [[a, b], [c, b], [c, d], [a, d]]) for n, a, b, c, d in own),
                image="..\\x.png",
            )
        )
    ),
    "VIA": {"via.json": VIA},
    "VIA, 1": {"via.json": {k: {**v, "regions": dict(enumerate(v["regions"]))} for k, v in VIA.items()}},
    "VIA, project": {"via.json": {"_via_settings": {}, "_via_img_metadata": VIA, "_via_attributes": {}}},
    "VIA CSV": {"via.csv": table(VIA_HEADER, via_row) + '\nempty.png,1,"{}",0,0,"{}","{}"'},
    "VoTT": {"x-export.json": {"assets": {name: vott(name, own) for name, own in BOXES.items()}}},
    "VoTT, assets": {f"{at}-asset.json": vott(*item) for at, item in enumerate(BOXES.items())},
    "CVAT": {
        "all.XML": cvat({f'name="{n}"': "".join(cvat_box(*b) for b in own) for n, own in BOXES.items()})
    },
    "CreateML": {"_annotations.createml.json": [create_ml(*item) for item in BOXES.items()]},
    "CreateML, labelImg": each(lambda name, own: [create_ml(name, own)]),
    "CSV of boxes": {
        "_annotations.csv": table(
            "filename,width,height,class,xmin,ymin,xmax,ymax\n", "{},64,48,{},{},{},{},{}".format
        )
    },
    "CSV of boxes, VoTT": {
        "x.csv": table('"image","xmin","ymin","xmax","ymax","label"', '"{0}",{2},{3},{4},{5},"{1}"'.format)
    },
    "CSV of boxes, spreadsheet": {
        "x.CSV": table(
            "My boxes;;;;;\nImage ID;Label;X min;Y min;X max;Y max\n;;;;;",
            lambda name, *row: "{};{};{},0;{};{};{}".format(name[:-4], *row),
        )
    },
}
PHOTOS = dict.fromkeys([*BOXES, "empty.png"])
EXPECTED = {**BOXES, "empty.png": []}


def boxes_of(source):
    return {
        sample["__key__"]: [
            (source.classes[label], *box)
            for label, box in zip(sample["labels"], sample["boxes"].tolist(), strict=True)
        ]
        for sample in source
    }


def targets_of(source):
    loader = fd.Loader(source, 1, task=fd.vision.Detection(None), train=False, device="cpu", num_workers=0)
    return next(iter(loader))[1][0]


@pytest.mark.parametrize("export", EXPORTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("place", ["images", "labels"])
def test_every_format_gives_the_same_boxes(tmp_path, export, encoding, place):
    put(tmp_path / "images", {**PHOTOS, "notes.json": {"made": 1}, "list.csv": "path,label\nb.JPG,dog"})
    for name in EXPORTS[export]:
        file = put(tmp_path / place, {name: EXPORTS[export][name]}) / name
        file.write_text(file.read_text("utf-8"), encoding)
        assert tool_of(file.read_bytes()[: 256 << 10]) == export.partition(",")[0]
    annotations = None if place == "images" else file if len(EXPORTS[export]) == 1 else tmp_path / place
    source = Annotated(tmp_path / "images", annotations)
    assert source.classes == ["background", "cät", "dog"]
    is_list = len(EXPORTS[export]) == 1 and file.suffix.lower() != ".csv"  # so it says which images count
    assert boxes_of(pickle.loads(pickle.dumps(source))) == (BOXES if is_list else EXPECTED)
    assert "masks" not in source[0]


@pytest.mark.parametrize("export", ["labelme", "VoTT"])
@pytest.mark.parametrize("access", ["password", "signature"])
def test_urls(tmp_path, export, access):
    put(tmp_path / "set", {**PHOTOS, **EXPORTS[export]})
    with guarded(tmp_path) as server:
        source = Annotated(urls(server, access)("set"))
        assert boxes_of(source) == (BOXES if export == "VoTT" else EXPECTED)
        assert SECRET not in repr(source.make_reader().cache_key())


def test_a_changed_file_changes_the_key_of_the_cache(tmp_path):
    before = Annotated(put(tmp_path, {**PHOTOS, **EXPORTS["labelme"]})).make_reader().cache_key()
    put(tmp_path, {"b.JSON": labelme(image="b.JPG")})
    assert Annotated(tmp_path).make_reader().cache_key() != before


def drawn(draw, degrees=0):
    """Drawn large, so that Pillow's way with edges does not count. `draw` gets a pen and the scale."""
    image = Image.new("L", (640, 480))
    draw(ImageDraw.Draw(image), 10)
    return np.asarray(image.rotate(-degrees, center=(300, 240)).reduce(10)) > 127


def oval(x_radius, y_radius, degrees=0):
    sides = np.array([30 - x_radius, 24 - y_radius, 30 + x_radius, 24 + y_radius])
    return drawn(lambda pen, k: pen.ellipse((sides * k).tolist(), 255), degrees)


PATCH = np.array([[0, 1, 1, 1, 1], [0, 1, 0, 0, 0], [0, 1, 1, 0, 0], [0, 0, 0, 0, 1]], np.uint8)
PLACED = np.pad(PATCH, ((44, 0), (50, 9))) > 0
Image.fromarray(PATCH).save(png := io.BytesIO(), "png")
MASK = ("x", "mask", [[50, 44], [54, 47]], ("mask", base64.b64encode(png.getvalue()).decode()))
RUNS = ", ".join(str(len(list(run))) for _, run in itertools.groupby(PATCH.ravel()))
FILLED = drawn(lambda pen, k: pen.polygon((np.ravel(TRIANGLE) * k).tolist(), 255))
ONE = 'name="a.jpg"'
OUTLINES = {
    "labelme polygon": (labelme(("x", None, TRIANGLE)), FILLED),
    "labelme circle": (labelme(("x", "circle", [[30, 24], [39, 36]])), oval(15, 15)),
    "labelme mask": (labelme(MASK), PLACED),
    "labelme group": (
        labelme(("x", "polygon", TRIANGLE, ("group_id", 0)), (*MASK, ("group_id", 0))),
        FILLED | PLACED,
    ),
    "VIA polygon": (
        via(({"name": "polygon", "all_points_x": [10, 40, 20], "all_points_y": [10, 12, 40]}, {})),
        FILLED,
    ),
    "VIA circle": (via(({"name": "circle", "cx": 30, "cy": 24, "r": 15}, {})), oval(15, 15)),
    "VIA ellipse": (
        via(({"name": "ellipse", "cx": 30, "cy": 24, "rx": 20, "ry": 9, "theta": math.radians(30)}, {})),
        oval(20, 9, 30),
    ),
    "VoTT polygon": (
        vott("a.jpg", [])
        | {
            "regions": [{"type": "POLYGON", "tags": ["x"], "points": [{"x": x, "y": y} for x, y in TRIANGLE]}]
        },
        FILLED,
    ),
    "CVAT polygon": (cvat({ONE: '<polygon label="x" points="10,10;40,12;20,40"/>'}), FILLED),
    "CVAT ellipse": (
        cvat({ONE: '<ellipse label="x" cx="30" cy="24" rx="20" ry="9" rotation="30"/>'}),
        oval(20, 9, 30),
    ),
    "CVAT rotated box": (
        cvat({ONE: cvat_box("x", 10, 14, 50, 34, more='rotation="30"')}),
        drawn(lambda pen, k: pen.rectangle([10 * k, 14 * k, 50 * k, 34 * k], 255), 30),
    ),
    "CVAT mask": (
        cvat({ONE: f'<mask label="x" rle="{RUNS}" left="50" top="44" width="5" height="4"/>'}),
        PLACED,
    ),
}


@pytest.mark.parametrize("kind", OUTLINES)
def test_outlines_cover_their_pixels(tmp_path, kind):
    content, expected = OUTLINES[kind]
    put(tmp_path, {"a.jpg": None, "a.xml" if "CVAT" in kind else "a.json": content})
    targets = targets_of(Annotated(tmp_path))
    (mask,) = targets["masks"].numpy() > 0
    assert (mask ^ expected).sum() <= 0.04 * expected.sum()
    around = Image.fromarray(expected).getbbox()
    assert np.allclose(targets["boxes"], [around], atol=0 if "mask" in kind else 1.1)
    assert "masks" not in Annotated(tmp_path, masks=False)[0]


@pytest.mark.parametrize("odd", range(3))
def test_masks_do_not_depend_on_which_file_is_odd(tmp_path, odd):
    outline, box = ("x", "polygon", TRIANGLE), ("x", "rectangle", [[1, 2], [9, 8]])

    def write(usual, other):
        for at in range(3):
            put(tmp_path, {f"{at}.jpg": None, f"{at}.json": labelme(other if at == odd else usual)})

    write(box, outline)
    assert not any("masks" in sample for sample in Annotated(tmp_path))
    write(outline, box)
    with pytest.raises(fd.DataError, match=rf"{odd}\.json.*only a box.*masks=False.*masks=True"):
        len(Annotated(tmp_path))
    assert len(Annotated(tmp_path, masks=False)) == 3
    assert targets_of([Annotated(tmp_path, masks=True)[odd]])["masks"].sum() == 48


def test_classes_keep_their_declared_order_and_ignored_regions_are_crowds(tmp_path):
    put(
        tmp_path,
        {"a.jpg": None, "x.xml": cvat({ONE: cvat_box("ant", 1, 2, 9, 8)}, ["zebra", "background", "ant"])},
    )
    assert Annotated(tmp_path).classes == ["background", "zebra", "ant"]
    assert Annotated(tmp_path)[0]["labels"].tolist() == [2]
    assert Annotated(tmp_path, classes=["ant"])[0]["labels"].tolist() == [0]
    with pytest.raises(fd.DataError, match="'ant', which is not among the classes"):
        len(Annotated(tmp_path, classes=["background", "zebra"]))
    put(tmp_path, {"a.json": labelme(("__ignore__", None, TRIANGLE), ("x", None, TRIANGLE))})
    sample = Annotated(tmp_path, tmp_path / "a.json")[0]
    assert (sample["labels"].tolist(), sample["iscrowd"].tolist()) == ([0, 1], [1, 0])


def test_vias_class_is_known_or_refused(tmp_path):
    def classes(attributes, **options):
        source = Annotated(put(tmp_path, {"a.jpg": None, "v.json": via((rect(), attributes))}), **options)
        return source.classes[source[0]["labels"][0]]

    assert classes({}) == "object"
    assert classes({"kind": {"cat": True, "dog": False}}) == "cat"
    assert classes({"Class": "cat", "pose": "left"}) == "cat"
    with pytest.raises(fd.DataError, match=r"may be their class.*kind.*pose.*classes="):
        classes({"kind": "cat", "pose": "left"})
    assert classes({"kind": "cat", "pose": "left"}, classes=["background", "left"]) == "left"
    with pytest.raises(fd.DataError, match="tick only one"):
        classes({"kind": {"cat": True, "dog": True}})


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (labelme(("nose", "point", [[1, 2]])), "point"),
        (labelme(("nose", "polygon", [[1, 2], [5, 6]])), "polygon of 2 points"),
        (labelme(flags={"nose": True}), "tag"),
        (via(({"name": "polyline"}, {"class": "nose"})), "polyline"),
        (cvat({ONE: '<tag label="nose"/>'}), "tag"),
        (cvat({ONE: '<skeleton label="nose"><points label="tip"/></skeleton>'}), "skeleton"),
    ],
)
def test_what_is_no_object_is_refused_until_classes_leave_it_out(tmp_path, content, kind):
    put(tmp_path, {"a.jpg": None, "a.json": content})
    with pytest.raises(fd.DataError, match=rf"a\.json.*'a\.jpg' has the {kind} 'nose'.*classes="):
        len(Annotated(tmp_path))
    assert boxes_of(Annotated(tmp_path, classes=["background", "cat"])) == {"a.jpg": []}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": []}, "fd.vision.Coco"),
        ("<annotation><object><bndbox></bndbox></object></annotation>", "fd.vision.Voc"),
        ([{"data": {"image": "a.jpg"}, "annotations": [{"result": [{"from_name": "x"}]}]}], "Label Studio"),
        ({"size": {}, "objects": [{"classTitle": "x"}]}, "Supervisely"),
        ({"imagePath": "logo.png"}, "none of the formats"),
        ("path,label\na.jpg,cat", "none of the formats"),
        ("a.jpg,10,20,9,8,cat", "add a header"),
        ("", "none of the formats"),
        ('{"version": "5', "not valid JSON"),
    ],
)
def test_other_formats_are_named(tmp_path, content, cause):
    put(tmp_path, {"a.jpg": None, "a.json": content})
    assert tool_of((tmp_path / "a.json").read_bytes()) is None
    for others in ({}, {"b.jpg": None, "b.json": labelme(image="b.jpg")}):
        with pytest.raises(fd.DataError, match=rf"a\.json.*{cause}"):
            len(Annotated(put(tmp_path, others)))


CORNERS = "filename,xmin,ymin,xmax,ymax"


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"x.xml": "<annotations><version/><track/></annotations>"}, "CVAT for video"),
        ({"a.json": labelme(("x", "rectangle", [[1, 2], [math.nan, 3]]))}, "not coordinates"),
        ({"a.json": {"imageData": None}}, "lacks 'shapes'"),
        ({"a.json": labelme(("", None, TRIANGLE))}, "without a class"),
        ({"a.json": labelme(image="b.jpg"), "b.jpg": None}, "named for 'a.jpg', but says"),
        ({"a.json": labelme(imageWidth=32)}, "drawn on one of 32 x 48"),
        (
            {"x.xml": cvat({ONE: '<mask label="x" rle="1, 2" left="0" top="0" width="5" height="4"/>'})},
            "add up",
        ),
        ({"x.csv": f"{CORNERS}\na.jpg,0.1,0.1,0.5,0.5"}, "shares of the image"),
        ({"x.csv": f"{CORNERS},species\na.jpg,1,2,9,8,cat"}, "whether the class is"),
        ({"x.csv": f"{CORNERS}\na.jpg,1,2,9"}, "line 2 has 4 of 5"),
        ({"x.csv": f"{CORNERS}\nother/a.jpg,1,2,9,8"}, "none of the images"),
        (dict.fromkeys(["x.csv", "y.csv"], f"{CORNERS}\na.jpg,1,2,9,8"), "and also in"),
        ({"x.csv": f"{CORNERS}\n/u/in/c.jpg,1,2,9,8\n/v/in/a.jpg,1,2,9,8", "in/c.jpg": None}, "same way"),
        ({}, "no JSON, XML or CSV"),
    ],
)
def test_bad_files(tmp_path, files, cause):
    with pytest.raises(fd.DataError, match=cause):
        list(Annotated(put(tmp_path, {"a.jpg": None, **files})))


def test_the_files_of_splits_share_a_folder_of_images(tmp_path):
    put(tmp_path, {"a.jpg": None, "b.jpg": None, "train.csv": f"{CORNERS}\na.jpg,1,2,9,8"})
    put(tmp_path, {"Test.csv": f"{CORNERS}\nb.jpg,1,2,9,8"})
    with pytest.raises(fd.DataError, match=r"several splits.*annotations="):
        len(Annotated(tmp_path))
    assert boxes_of(Annotated(tmp_path, tmp_path / "train.csv")) == {"a.jpg": [("object", 1, 2, 9, 8)]}


def test_a_cvat_project_is_read_one_subset_at_a_time(tmp_path):
    images = {f'{ONE} subset="{name}"': cvat_box(name, 1, 2, 9, 8) for name in ("Train", "Validation")}
    file = (
        put(tmp_path, {"images/Train/a.jpg": None, "images/Validation/a.jpg": None, "x.xml": cvat(images)})
        / "x.xml"
    )
    with pytest.raises(fd.DataError, match=r"several splits.*images/Train"):
        len(Annotated(tmp_path))
    for name in ("Train", "Validation"):
        assert boxes_of(Annotated(tmp_path / "images" / name, file)) == {"a.jpg": [(name, 1, 2, 9, 8)]}


def test_pictures_that_are_no_samples_are_left_out(tmp_path):
    put(tmp_path / "one", {"a.jpg": None, "a.json": labelme(), "a_json/label.png": None})
    assert list(boxes_of(Annotated(tmp_path / "one"))) == ["a.jpg"]
    put(
        tmp_path / "two",
        {f"images/{name}": None for name in PHOTOS} | {"masks/a.png": None} | EXPORTS["CVAT"],
    )
    assert list(boxes_of(Annotated(tmp_path / "two"))) == [f"images/{name}" for name in BOXES]
