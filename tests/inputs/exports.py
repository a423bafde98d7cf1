"""Data sets as their tools save them. Each image's pixels and targets tell its split and number."""

import json

import numpy as np
from PIL import Image

NAMES = ["cat", "dog"]


def photo(level):
    return Image.new("RGB", (80, 40), (level,) * 3)


def box_of(level):
    return [10 + level // 10, 10, 60, 30]


def name_of(level):
    return NAMES[level // 10 % 2]


def map_of(level):
    left, top, right, bottom = box_of(level)
    ids = np.zeros((40, 80), np.uint8)
    ids[top:bottom, left:right] = 1 + NAMES.index(name_of(level))
    return ids


def yolo_line(level):
    left, top, right, bottom = box_of(level)
    values = (left + right) / 160, (top + bottom) / 80, (right - left) / 80, (bottom - top) / 40
    return " ".join(map(str, (NAMES.index(name_of(level)), *values))) + "\n"


def voc_xml(level):
    left, top, right, bottom = box_of(level)
    box = f"<xmin>{left + 1}</xmin><ymin>{top + 1}</ymin><xmax>{right}</xmax><ymax>{bottom}</ymax>"
    return f"<annotation><object><name>{name_of(level)}</name><bndbox>{box}</bndbox></object></annotation>"


def labelme(level):
    shape = {"label": name_of(level), "points": np.reshape(box_of(level), (2, 2)).tolist()}
    return json.dumps(
        {"shapes": [shape | {"shape_type": "rectangle"}], "imagePath": "a.jpg", "imageData": None}
    )


def grey_map(level):
    return Image.fromarray(map_of(level))


def colour_map(level):
    return Image.fromarray(np.array([[0, 0, 0], [250, 50, 83], [128, 128, 128]], np.uint8)[map_of(level)])


def lines(form, header=""):
    def text(images):
        rows = (form.format(*box_of(level), stem=stem, name=name_of(level)) for stem, level in images.items())
        return header + "".join(f"{row}\n" for row in rows)

    return Whole(text)


class Whole:
    """A file for all of a split's images. `text` gets their levels by stem."""

    def __init__(self, text):
        self.text = text


def coco(above=""):
    def text(images):
        document = {"images": [], "annotations": [], "categories": []}
        for stem, level in images.items():
            left, top, right, bottom = box_of(level)
            document["images"].append({"id": level, "file_name": f"{above}{stem}.jpg"})
            category, box = 1 + NAMES.index(name_of(level)), [left, top, right - left, bottom - top]
            document["annotations"].append({"image_id": level, "category_id": category, "bbox": box})
        document["categories"] = [{"id": number, "name": name} for number, name in enumerate(NAMES, 1)]
        return json.dumps(document)

    return Whole(text)


def via(images):
    def entry(stem, level):
        left, top, right, bottom = box_of(level)
        shape = {"name": "rect", "x": left, "y": top, "width": right - left, "height": bottom - top}
        region = {"shape_attributes": shape, "region_attributes": {"class": name_of(level)}}
        return {"filename": f"{stem}.jpg", "size": 1, "regions": [region], "file_attributes": {}}

    return json.dumps({f"{stem}.jpg1": entry(stem, level) for stem, level in images.items()})


def cvat(images):
    box = '<box label="{name}" xtl="{0}" ytl="{1}" xbr="{2}" ybr="{3}"/>'
    listed = lines(f'<image name="{{stem}}.jpg" width="80" height="40">{box}</image>').text(images)
    return f"<annotations><version>1.1</version>{listed}</annotations>"


CLASSES, COLOURS = "cat\ndog\n", "background:0,0,0::\ncat:250,50,83::\ndog:128,128,128::\n"
STEMS = lines("{stem}")
# The source, the path of one split, and the files. In them S is the split, N an image's stem and C its class.
EXPORTS = {
    "class folders": ("ImageFolder", "{S}", {"{S}/{C}/{N}.jpg": photo}),
    "class folders with captions": (
        "ImageFolder",
        "{S}",
        {"{S}/{C}/{N}.jpg": photo, "{S}/{C}/{N}.txt": "a pet"},
    ),
    "Kaggle": (
        "ImageList",
        "{S}_images",
        {"{S}_images/{N}.jpg": photo, "{S}.csv": lines("{stem},{name}", "id,label\n")},
    ),
    "Hugging Face": (
        "ImageList",
        "{S}",
        {"{S}/{N}.jpg": photo, "{S}/metadata.csv": lines("{stem}.jpg,{name}", "file_name,label\n")},
    ),
    "COCO": (
        "Coco",
        "{S}2017",
        {
            "{S}2017/{N}.jpg": photo,
            "annotations/instances_{S}2017.json": coco(),
            "annotations/captions_{S}2017.json": coco(),
        },
    ),
    "COCO beside": ("Coco", "images/{S}", {"images/{S}/{N}.jpg": photo, "{S}.JSON": coco()}),
    "CVAT COCO": (
        "Coco",
        "images/{S}",
        {"images/{S}/{N}.jpg": photo, "annotations/instances_{S}.json": coco()},
    ),
    "Roboflow COCO": ("Coco", "{S}", {"{S}/{N}.jpg": photo, "{S}/_annotations.coco.json": coco()}),
    "labelme COCO": (
        "Coco",
        "{S}",
        {
            "{S}/JPEGImages/{N}.jpg": photo,
            "{S}/Visualization/{N}.jpg": photo,
            "{S}/annotations.json": coco("JPEGImages/"),
        },
    ),
    "Label Studio COCO": ("Coco", "{S}", {"{S}/images/{N}.jpg": photo, "{S}/result.json": coco("images/")}),
    "Darknet": (
        "Yolo",
        "{S}.txt",
        {
            "obj/{S}{N}.jpg": photo,
            "obj/{S}{N}.txt": yolo_line,
            "{S}.txt": lines("data/obj/{{S}}{stem}.jpg"),
            "pets.names": CLASSES,
        },
    ),
    "CVAT Darknet": (
        "Yolo",
        "obj_{S}_data",
        {
            "obj_{S}_data/{N}.jpg": photo,
            "obj_{S}_data/{N}.txt": yolo_line,
            "{S}.txt": lines("data/obj_{{S}}_data/{stem}.jpg"),
            "obj.names": CLASSES,
        },
    ),
    "Roboflow Darknet": (
        "Yolo",
        "{S}",
        {"{S}/{N}.jpg": photo, "{S}/{N}.txt": yolo_line, "{S}/_darknet.labels": CLASSES},
    ),
    "labelImg YOLO": (
        "Yolo",
        "images/{S}",
        {"images/{S}/{N}.JPG": photo, "images/{S}/{N}.TXT": yolo_line, "images/{S}/classes.txt": CLASSES},
    ),
    "Ultralytics": (
        "Yolo",
        "images/{S}",
        {
            "images/{S}/{N}.jpg": photo,
            "labels/{S}/{N}.txt": yolo_line,
            "data.YAML": Whole(lambda _: "{S}: images/{S}\n"),
            "": "names: [cat, dog]\n",
        },
    ),
    "Roboflow YOLO": (
        "Yolo",
        "{S}",
        {
            "{S}/images/{N}.jpg": photo,
            "{S}/labels/{N}.txt": yolo_line,
            "data.yaml": Whole(lambda _: "{S}: ../{S}/images\n"),
            "": "names: [cat, dog]\n",
        },
    ),
    "YOLO in capitals": (
        "Yolo",
        "Images/{S}",
        {"Images/{S}/{N}.jpg": photo, "Annotations/{S}/{N}.txt": yolo_line, "Classes.TXT": CLASSES},
    ),
    "VOC": (
        "Voc",
        "ImageSets/Main/{S}.txt",
        {
            "JPEGImages/{S}{N}.jpg": photo,
            "Annotations/{S}{N}.xml": voc_xml,
            "ImageSets/Main/{S}.txt": lines("{{S}}{stem}"),
        },
    ),
    "VoTT VOC": (
        "Voc",
        "ImageSets/Main/cat_{S}.txt",
        {
            "JPEGImages/{S}{N}.jpg": photo,
            "Annotations/{S}{N}.xml": voc_xml,
            "ImageSets/Main/cat_{S}.txt": lines("{{S}}{stem}.jpg 1"),
        },
    ),
    "labelImg VOC": ("Voc", "images/{S}", {"images/{S}/{N}.jpg": photo, "images/{S}/{N}.XML": voc_xml}),
    "VOC apart": ("Voc", "images/{S}", {"images/{S}/{N}.jpg": photo, "annotations/{S}/{N}.xml": voc_xml}),
    "CVAT masks": (
        "Voc",
        "ImageSets/Segmentation/{S}.txt",
        {
            "JPEGImages/{S}{N}.jpg": photo,
            "SegmentationClass/{S}{N}.png": colour_map,
            "SegmentationObject/{S}{N}.png": colour_map,
            "ImageSets/Segmentation/{S}.txt": lines("{{S}}{stem}"),
            "labelmap.txt": COLOURS,
        },
    ),
    "labelme": ("Annotated", "{S}", {"{S}/{N}.jpg": photo, "{S}/{N}.json": labelme}),
    "VIA": ("Annotated", "{S}", {"{S}/{N}.jpg": photo, "{S}/via_region_data.json": Whole(via)}),
    "CVAT XML": ("Annotated", "{S}", {"{S}/images/{N}.jpg": photo, "{S}/annotations.xml": Whole(cvat)}),
    "Roboflow RetinaNet": (
        "Annotated",
        "{S}",
        {"{S}/{N}.jpg": photo, "{S}/_annotations.csv": lines("{stem}.jpg,{0},{1},{2},{3},{name}")},
    ),
    "ADE20K": ("Paired", "images/{S}", {"images/{S}/{N}.jpg": photo, "annotations/{S}/{N}.png": grey_map}),
    "Cityscapes": (
        "Paired",
        "leftImg8bit/{S}",
        {
            "leftImg8bit/{S}/{C}ville/{N}_leftImg8bit.png": photo,
            "gtFine/{S}/{C}ville/{N}_gtFine_labelIds.png": grey_map,
            "gtFine/{S}/{C}ville/{N}_gtFine_color.png": colour_map,
            "gtFine/{S}/{C}ville/{N}_gtFine_polygons.json": "{}",
        },
    ),
    "CamVid": (
        "Paired",
        "{S}",
        {"{S}/{N}.png": photo, "{S}_labels/{N}_L.png": colour_map, "labelmap.txt": COLOURS},
    ),
    "Roboflow masks": (
        "Paired",
        "{S}",
        {
            "{S}/{N}.jpg": photo,
            "{S}/{N}_mask.png": grey_map,
            "{S}/_classes.csv": "Pixel Value, Class\n0, background\n1, cat\n2, dog\n",
        },
    ),
    "images and masks": (
        "Paired",
        "{S}",
        {"{S}/imgs/image_{N}.jpg": photo, "{S}/masks/mask_{N}.PNG": grey_map},
    ),
}
STRAYS = {
    "README.txt": "Exported with love. 1.jpg is blurred.",
    "LICENSE.txt": "0.jpg CC-BY\n1.jpg CC-BY\n2.jpg CC-BY\n",
    "calib.txt": "335.4 335.3 129.9 99.2 -0.14 0.09\n",
    "config.yaml": "lr: 0.1\ntrain: true\n",
    "metrics.csv": "epoch,loss\n0,1.5\n1,0.7\n2,0.3\n",
    "notes.json": '{"info": {"year": 2026}}',
    "training_logs/pipeline.config": "model {}\n",
    ".DS_Store": "",
    "__MACOSX/._0.jpg": "",
}


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        with path.open("a") as file:
            file.write(content)
    else:
        content.save(path, "JPEG" if path.suffix.lower() == ".jpg" else "PNG")


def export(root, kind, splits):
    """Every split has the same file names. Returns each one's levels."""
    files, levels = EXPORTS[kind][2], {}
    for number, split in enumerate(splits):
        images = {str(n): 10 * (1 + 4 * number + n) for n in range(3)}
        levels[split] = list(images.values())
        for path, content in files.items():
            if isinstance(content, Whole):
                put(root / path.format(S=split), content.text(images).replace("{S}", split))
            for stem, level in images.items() if path and not isinstance(content, Whole) else ():
                file = root / path.format(S=split, N=stem, C=name_of(level))
                if not file.exists():
                    put(file, content if isinstance(content, str) else content(level))
    if "" in files:  # the end of the description
        put(root / next(path for path in files if path.startswith("data.")), files[""])
    return levels
