"""The table of layouts, by which a plain path becomes a source. One match opens, and all else is refused."""

from __future__ import annotations

import pkgutil
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple
from urllib.parse import unquote

from flash_data.codecs.images import looks_like_image
from flash_data.codecs.tar.shard import looks_like_tar
from flash_data.errors import DataError
from flash_data.events.formats import is_recording_name, surely_events
from flash_data.io.patterns import Urls
from flash_data.io.urls import basename, folder_of, redact, scrub
from flash_data.pack.arrow_store import DRAFT, MANIFEST, PLAN
from flash_data.pack.beton import looks_like_beton
from flash_data.sources import tables
from flash_data.sources.base import Source
from flash_data.sources.shards.records import COMPANION_NAME
from flash_data.sources.shards.tfrecord import looks_like_tfrecord
from flash_data.sources.split_names import refuse_several_splits, split_of
from flash_data.vision.sources.files import images_among
from flash_data.vision.sources.survey import Clue, Survey
from flash_data.vision.sources.tool_formats import tool_of
from flash_data.vision.sources.usual_names import PREVIEWS, VOC_MAPS
from flash_data.vision.sources.yolo_description import is_description, is_list, is_yaml, read_description
from flash_data.vision.sources.yolo_lines import YOLO_LINE

_FEW, _START = 4, 4096
_TAR = r"\.(tar(\.\w+)?|tgz|tbz2?|txz|tzst)$"
_NO_TEXT = r"\.(?!([ct]sv|jsonl?|ndjson|txt|md|ya?ml|gz|bz2|xz|zst)$)\w+$"
_LABEL_FILE = r"(?i)\.(jsonl?|xml|[ct]sv)$"
_VOC_LIST = r"/ImageSets/{}/([^/]*_(?=train|val|test))?(?P<split>[^/]+)\.txt$"
_Evidence = Callable[[Survey], Iterable[Clue]]
_Content = Callable[[bytes], object]
_Arguments = dict[str, Any]  # the first has "" for a name


def _place(survey: Survey, clue: Clue) -> _Arguments:
    return {"": clue.images or survey.folder or (survey.urls if survey.urls[1:] else survey.urls[0])}


class Layout(NamedTuple):
    """Of the entries with one name, the first with evidence counts. Of all, those of the highest rank do."""

    name: str
    source: str  # below flash_data
    evidence: _Evidence
    arguments: Callable[[Survey, Clue], _Arguments] = _place
    rank: int = 1  # 2 for a manifest, which says what all is; 0 for what is often a part of other data
    is_last_resort: bool = False

    def hides(self, later: Layout) -> bool:
        return self.rank == 2 or self.name == later.name or later.is_last_resort


def _manifest(name: str, content: bytes = b"") -> _Evidence:
    def find(survey: Survey) -> Iterator[Clue]:
        given = [] if survey.folder else [url for url in survey.files if basename(url) == name]
        for url in [survey.url_of(name)] if survey.has(name) else given[:1]:
            if re.search(content, survey.read(url, _START)):
                yield Clue(url)

    return find


def _named(names: str, unless: str = "$^") -> _Evidence:
    """A name is enough, so that a damaged file is reported as such."""

    def find(survey: Survey) -> Iterator[Clue]:
        own = survey.sample_names if survey.folder else list(map(basename, survey.files))
        found = [name for name in own if re.search(names, name, re.IGNORECASE)]
        if found and not any(re.search(unless, name, re.IGNORECASE) for name in own):
            images = [name for name in images_among(own) if not PREVIEWS.match(name)]
            yield Clue(found[0], doubt="images lie beside it" if len(images) > len(found) else None)

    return find


def _begins(content: _Content) -> _Evidence:
    def find(survey: Survey) -> Iterator[Clue]:
        urls = (url for url in survey.files if not survey.folder or not images_among([basename(url)]))
        urls = (url for url in urls if len(survey.files) == 1 or not COMPANION_NAME.search(basename(url)))
        return (Clue(url) for url in islice(urls, _FEW) if content(survey.start_of(url, _START)))

    return find


def _labels(names: str, content: _Content | None = None) -> _Evidence:
    def find(survey: Survey) -> Iterator[Clue]:
        found = (clue for clue in survey.labels if re.search(names, redact(clue.url), re.IGNORECASE))
        return (clue for clue in found if not content or content(survey.head_of(clue.url)))

    return find


def _lists(names: str, labels: _Evidence, test: Callable[[str], object] = bool) -> _Evidence:
    """One that is given, or those of a folder whose images have these labels."""

    def find(survey: Survey) -> Iterator[Clue]:
        urls = survey.lists if any(labels(survey)) else []
        for url in urls if survey.folder else survey.files[:1]:
            if (found := re.search(names, redact(url), re.IGNORECASE)) and test(url):
                yield Clue(url, url, found["split"] if survey.folder else basename(url)[:-4])

    return find


def _recordings(survey: Survey) -> Iterator[Clue]:
    names = sorted(filter(is_recording_name, survey.sample_names), key=lambda name: "event" not in name)
    urls = map(survey.url_of, names[:_FEW]) if survey.folder else survey.files[:1]
    return (Clue(url) for url in urls if surely_events(url, survey.start_of(url, _START)))


def _image_files(survey: Survey) -> Iterator[Clue]:
    are_named_so = not survey.folder and all(images_among([basename(url)]) for url in survey.files)
    if are_named_so and looks_like_image(survey.start_of(survey.files[0], _START)):
        yield Clue(survey.files[0])


def _descriptions(survey: Survey) -> Iterator[Clue]:
    beside = map(survey.url_of, filter(is_yaml, survey.own_names)) if survey.photos else []
    found = list(filter(is_description, beside if survey.folder else survey.files[:1]))
    for url in [url for url in found if basename(url) == "data.yaml"] or found:
        yield from (Clue(url, split=split) for split in read_description(url).places)


def _label_maps(survey: Survey) -> Iterator[Clue]:
    found = [clue for clue in survey.labels if images_among([basename(clue.url)])]
    paired = {folder_of(clue.url) for clue in found if clue.each[0]}
    other = next((basename(folder_of(clue.url)) for clue in found if folder_of(clue.url) not in paired), None)
    for clue in found if not any(_voc_maps(survey)) else []:
        if clue.each[0]:
            yield clue._replace(doubt=f"{other} may hold the label maps") if other else clue


def _all_files(survey: Survey, _: Clue) -> _Arguments:
    return {"": survey.files}


def _indexes(survey: Survey, _: Clue) -> _Arguments:
    return {"": survey.folder or [url for url in survey.files if basename(url) == "index.json"]}


def _own_folder(survey: Survey, clue: Clue) -> _Arguments:
    """The source finds its images and labels again, from the given folder unless that holds several sets."""
    is_alone = all(other.images == clue.images for other in survey.labels if other.each[0])
    return {"": survey.folder if is_alone else clue.images, "split": clue.split if is_alone else None}


def _coco(survey: Survey, clue: Clue) -> _Arguments:
    own = basename(clue.images)
    is_in_names = own not in ("images", "data", clue.split) and f'"{own}'.encode() in survey.head_of(clue.url)
    starts_at_top = basename(clue.url) == "result.json" or (
        is_in_names and folder_of(clue.images) == folder_of(clue.url)
    )
    return {"": folder_of(clue.url) if starts_at_top else clue.images, "annotations": clue.url}


def _voc(survey: Survey, clue: Clue) -> _Arguments:
    listed = {"": folder_of(folder_of(folder_of(clue.url))), "split": clue.split}
    is_map = re.search(r"(?i)/Segmentation(Class[^/]*/|/[^/]*$)", redact(clue.url))
    return (_own_folder(survey, clue) if clue.each[0] else listed) | {"segmentation": bool(is_map)}


def _annotated(_: Survey, clue: Clue) -> _Arguments:
    own = folder_of(clue.url) if basename(clue.url).endswith("-asset.json") else clue.url  # VoTT has many
    return {"": clue.images, "annotations": folder_of(clue.each[0]) or own}


def _image_list(_: Survey, clue: Clue) -> _Arguments:
    return {"": clue.url, "root": clue.images}


def _paired(_: Survey, clue: Clue) -> _Arguments:
    plain = [re.sub(r"/\*\.\w+(?=$|\?|::)", "", pattern) for pattern in clue.each]
    mask, image = plain if plain[0] != plain[1] else clue.each
    return {"": {"image": image, "mask": mask}}


def _is_coco(head: bytes) -> bool:
    has_lists = re.search(rb'"(images|annotations)"\s*:\s*\[\s*\{', head)
    return bool(has_lists and re.search(b'"(file_name|bbox|coco_url)"', head))


_yolo_lines = _labels(r"\.txt$", YOLO_LINE.search)
_yolo_lists = _lists(r"/(?P<split>[^/]+)\.txt$", _yolo_lines, is_list)
_voc_xml = _labels(r"\.xml$", re.compile(b"<annotation[ >]").search)
_voc_maps = _labels(VOC_MAPS)
_image_lists = _labels(r"\.([ct]sv|jsonl)$", lambda head: not tool_of(head))
_EMPTY_OR_DAMAGED = re.compile(rb"\s*(\w+( [\d.]+){4}(\s+|\Z))*")
_PATH_AND_LABEL = re.compile(rb"(?i)\S+\.(jpe?g|png)[ \t]+\w+(\s+\d+)*\s*\n")
_path_lists = _labels(r"^(?!.*/ImageSets/).*\.txt$", _PATH_AND_LABEL.match)
_STORED_TABLE = "|".join(map(re.escape, tables.SUFFIXES))
_TEXT_TABLE = "|".join(map(re.escape, tables.TEXT_SUFFIXES))
_stored_tables = _named(f"({_STORED_TABLE})$", unless=f"{_TAR}|{re.escape(MANIFEST)}$")
_PACKS = "pack.packed.open_packs"
LAYOUTS = [
    Layout("pack", _PACKS, _manifest(MANIFEST), lambda survey, _: {"": survey.folder or survey.files}, 2),
    Layout("pack", "pack.Packed", _manifest(f"{DRAFT}/{PLAN}"), rank=2),  # which refuses it
    Layout("LeRobot", "episodes.LeRobot", _manifest("meta/info.json"), rank=2),
    Layout("MDS", "MDS", _manifest("index.json", b'"column_encodings"|"raw_data"'), _indexes, rank=2),
    Layout("MDS", "MDS", _named(r"shard\.\d+\.mds")),  # which asks for the index
    Layout("beton", _PACKS, _named(r"^[^/]*\.beton$"), _all_files),
    Layout("tar shards", "WebDataset", _named(f"^[^/]*{_TAR}")),
    Layout("TFRecord", "TFRecord", _named(r"^[^/]*\.(tfrec(ords?)?|record)\b")),
    Layout("table", "Table", _stored_tables),
    Layout("event recordings", "events.Recordings", _recordings),
    Layout("image files", "vision.sources.folder.ImageFiles", _image_files, _all_files),
    Layout("COCO", "vision.Coco", _labels(r"instances_[^/]*\.json$", _is_coco), _coco),
    Layout("COCO", "vision.Coco", _labels(r"\.json$", _is_coco), _coco),
    Layout("YOLO", "vision.Yolo", _descriptions, lambda _, clue: {"": clue.url, "split": clue.split}),
    Layout("YOLO", "vision.Yolo", _yolo_lists),
    Layout("YOLO", "vision.Yolo", _yolo_lines, _own_folder),
    Layout("YOLO", "vision.Yolo", _labels(r"/labels/.*\.txt$", _EMPTY_OR_DAMAGED.fullmatch), _own_folder),
    Layout("VOC", "vision.Voc", _lists(_VOC_LIST.format("Main"), _voc_xml), _voc),
    Layout("VOC", "vision.Voc", _voc_xml, _voc),
    Layout("VOC", "vision.Voc", _lists(_VOC_LIST.format("Segmentation"), _voc_maps), _voc),
    Layout("VOC", "vision.Voc", _voc_maps, _voc),
    Layout("labelling tool", "vision.Annotated", _labels(r"\.(json|xml|csv)$", tool_of), _annotated),
    Layout("label maps", "vision.Paired", _label_maps, _paired),
    Layout("image list", "vision.ImageList", _image_lists, _image_list),
    Layout("image list", "vision.ImageList", _path_lists, _image_list),
    Layout("class folders", "vision.ImageFolder", lambda survey: survey.image_folders(True)),
    Layout("images", "vision.ImageFolder", lambda survey: survey.image_folders(False), rank=0),
    Layout("beton", _PACKS, _begins(looks_like_beton), _all_files, is_last_resort=True),
    Layout("TFRecord", "TFRecord", _begins(looks_like_tfrecord), is_last_resort=True),
    Layout("table", "Table", _begins(lambda head: head.startswith(tables.STARTS)), is_last_resort=True),
    Layout("table", "Table", _named(rf"({_TEXT_TABLE})(\.\w+)?$", _NO_TEXT), is_last_resort=True),
    Layout("tar shards", "WebDataset", _begins(looks_like_tar), is_last_resort=True),
]


class Match(NamedTuple):
    layout: Layout
    clue: Clue
    arguments: _Arguments

    def open(self) -> Source:
        source = pkgutil.resolve_name(f"flash_data.{self.layout.source}")
        return source(self.arguments[""], **{name: value for name, value in self.arguments.items() if name})

    @property
    def call(self) -> str:
        written = (f"{name}={value!r}".removeprefix("=") for name, value in self.arguments.items() if value)
        return scrub(f"fd.{self.layout.source}({', '.join(written)})", self.clue.url)

    @property
    def why(self) -> str:
        doubt = f", but {self.clue.doubt}" if self.clue.doubt else ""
        is_folder = self.layout.source == "vision.ImageFolder"
        evidence = "what is in" if is_folder else "files such as" if self.clue.each[0] else "the file"
        name = "/".join(unquote(redact(self.clue.url)).split("/")[-2 if self.clue.each[0] else -1 :])
        return f"{self.layout.name}, by {evidence} {name}{doubt}"


def recognise(urls: Urls) -> Match:
    """The one layout that the paths have. Raises DataError, with the calls that would open them."""
    survey = Survey(urls)
    matches = _as_labels(survey) or _matches(survey)
    if not matches:
        raise _unknown(survey)
    best = [match for match in matches if match.layout.rank == matches[0].layout.rank]
    folders = [match for match in matches if match.layout.source == "vision.ImageFolder"]
    counted = matches if len(folders) > 1 else best  # one folder may hold the images of any list
    splits = {split_of(m.clue.split) or m.clue.split: m for m in reversed(counted) if m.clue.split}
    lists = {split: basename(url) for url in survey.lists if (split := split_of(basename(url)))}
    fix = "write"
    if len(splits) > 1:
        best = [splits[name] for name in sorted(splits, key=lambda name: (name != "train", name))]
        cause = f"it has the splits {', '.join(str(match.clue.split) for match in best)}"
        if best[0].clue.images != best[1].clue.images and best[0].clue.images:
            fix = f"give one split, such as {redact(best[0].clue.images)}, or write"
    elif len(best) > 1 or best[0].clue.doubt:
        best = best if len(best) > 1 else matches
        fix = "to read the images alone, write" if best[0].layout.source == "vision.ImageFolder" else fix
        cause = f"its layout is not clear ({'; '.join(match.why for match in best[:_FEW])})"
    elif len(lists) > 1 and best[0].clue.images and best[0].layout.rank and not best[0].clue.split:
        cause = f"the splits in {', '.join(lists.values())} would be read as one"
        fix = "keep one split's samples with .filter(), by their __key__. To open them all, write"
    else:
        return best[0]
    fix += f" {' or '.join(match.call for match in best[:_FEW])}"
    raise DataError(cause, file=redact(survey.urls[0]), fix=fix)


def _as_labels(survey: Survey) -> list[Match]:
    """A file of labels stands for the images that it is for, as they are found from its folder."""
    if survey.folder or len(survey.files) > 1 or not re.search(_LABEL_FILE, basename(url := survey.files[0])):
        return []
    if not re.search(rb'(?i)\.(jpe?g|png|tiff?|bmp|webp|jfif)\b|"bbox"', survey.head_of(url)):
        return []
    folder = folder_of(url)
    around = Survey(folder_of(folder) if re.match(r"(?i)label|ann", basename(folder)) else folder)
    return [match for match in _matches(around) if match.clue.url == url and not match.clue.each[0]][:1]


def _matches(survey: Survey) -> list[Match]:
    found: dict[str, Match] = {}
    for layout in LAYOUTS:
        if not any(match.layout.hides(layout) for match in found.values()):
            for clue in layout.evidence(survey):
                match = Match(layout, clue, layout.arguments(survey, clue))
                found.setdefault(match.call, match)
    return sorted(found.values(), key=lambda match: -match.layout.rank)


def _unknown(survey: Survey) -> DataError:
    refuse_several_splits(survey.sample_names, survey.urls[0])
    if survey.folder is None:
        found = f"it begins with {survey.head[:16]!r}" if survey.head else "it is empty"
    else:
        found = f"it holds {', '.join(survey.sample_names[:3])}" if survey.sample_names else "it has no files"
    return DataError(
        f"not in a format that can be told by its content ({found})",
        file=redact(survey.folder or survey.files[0]),
        fix="give shards, a table, a pack, or a folder of images, recordings or episodes; for a file of "
        "annotations give its images' folder; for anything else pass a source or a torch Dataset",
    )
