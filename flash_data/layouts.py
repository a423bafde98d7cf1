"""The table of layouts, by which a plain path becomes a source. One match opens, and all else is refused."""

from __future__ import annotations

import pkgutil
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from flash_data.codecs.images import looks_like_image
from flash_data.codecs.tar.shard import looks_like_tar
from flash_data.errors import DataError
from flash_data.events.formats import is_recording_name, surely_events
from flash_data.io.patterns import Urls
from flash_data.io.urls import basename, folder_of, redact, scrub
from flash_data.pack.beton import looks_like_beton
from flash_data.sources.base import Source
from flash_data.sources.shards.records import COMPANION_NAME
from flash_data.sources.shards.tfrecord import looks_like_tfrecord
from flash_data.sources.split_names import refuse_several_splits, split_of
from flash_data.vision.sources.files import images_among
from flash_data.vision.sources.survey import Clue, Survey
from flash_data.vision.sources.tool_formats import tool_of
from flash_data.vision.sources.yolo_description import is_description, is_list, read_description
from flash_data.vision.sources.yolo_lines import YOLO_LINE

_FEW = 4
_TAR = r"\.(tar(\.\w+)?|tgz|tbz2?|txz|tzst)$"
_NO_TEXT = r"\.(?!([ct]sv|jsonl?|ndjson|txt|md|ya?ml|gz|bz2|xz|zst)$)\w+$"
_VOC_LIST = r"/ImageSets/{}/([^/]*_(?=train|val|test))?(?P<split>[^/]+)\.txt$"
_is_mds = re.compile(b'"column_encodings"|"raw_data"').search
_is_table = re.compile(rb"PAR1|ARROW1|\xff{4}").match
_is_coco = re.compile(rb'(?s)"(images|annotations)"\s*:\s*\[\s*\{.*"(file_name|bbox|coco_url)"').search
_Evidence = Callable[[Survey], Iterable[Clue]]
_Content = Callable[[bytes], object]


def _place(survey: Survey, clue: Clue) -> dict[str, Any]:
    return {"": clue.images or survey.folder or (survey.urls if survey.urls[1:] else survey.urls[0])}


class Layout(NamedTuple):
    """Of the entries with one name, the first with evidence counts. Of all, those of the highest rank do."""

    name: str
    source: str  # below flash_data
    evidence: _Evidence
    arguments: Callable[[Survey, Clue], dict[str, Any]] = _place
    rank: int = 1  # 2 for a manifest, which says what all is; 0 for what is often a part of other data


def _manifest(name: str, content: _Content = lambda _: True) -> _Evidence:
    return lambda survey: (
        [Clue(name)] if survey.has(name) and content(survey.head_of(survey.url_of(name))) else []
    )


def _files(names: str, content: _Content | None = None, unless: str = "$^") -> _Evidence:
    """By a file's name, so that a damaged one is reported as such, or else by the first one's content."""

    def find(survey: Survey) -> Iterator[Clue]:
        own = survey.sample_names if survey.folder else list(map(basename, survey.files))
        first = sorted(survey.files[:64], key=lambda url: bool(COMPANION_NAME.search(basename(url))))[:1]
        found = [name for name in own if re.search(names, name, re.IGNORECASE)]
        found = found or [url for url in first if content and content(survey.start_of(url)[:4096])]
        if found and not any(re.search(unless, name, re.IGNORECASE) for name in own):
            yield Clue(found[0], doubt="images lie beside it" if images_among(own)[len(found) :] else None)

    return find


def _labels(names: str, content: _Content) -> _Evidence:
    return lambda survey: (
        clue
        for clue in survey.labels
        if re.search(names, redact(clue.url), re.IGNORECASE) and content(survey.head_of(clue.url))
    )


def _lists(names: str, labels: _Evidence, test: Callable[[str], object] = bool) -> _Evidence:
    """One that is given, or those of a folder whose images have these labels."""

    def find(survey: Survey) -> Iterator[Clue]:
        urls = map(survey.url_of, survey.sample_names) if any(labels(survey)) else []
        for url in sorted(urls if survey.folder else survey.files[:1], key=len):
            if (found := re.search(names, redact(url), re.IGNORECASE)) and test(url):
                yield Clue(url, url, found["split"] if survey.folder else basename(url)[:-4])

    return find


def _recordings(survey: Survey) -> Iterator[Clue]:
    names = sorted(
        filter(is_recording_name, survey.sample_names), key=lambda name: "event" not in name.lower()
    )
    urls = map(survey.url_of, names) if survey.folder else survey.files
    return (Clue(url) for url in islice(urls, _FEW) if surely_events(url, survey.start_of(url)[:4096]))


def _image_files(survey: Survey) -> Iterator[Clue]:
    if not survey.folder and all(images_among([basename(url)]) for url in survey.files):
        yield from [Clue(survey.files[0])] * looks_like_image(survey.head)


def _descriptions(survey: Survey) -> Iterator[Clue]:
    found = list(filter(is_description, survey.files if survey.photos or len(survey.files) == 1 else []))
    for url in [url for url in found if basename(url) == "data.yaml"] or found:
        yield from (Clue(url, split=split) for split in read_description(url).places)


def _label_maps(survey: Survey) -> Iterator[Clue]:
    found = (clue for clue in survey.labels if clue.each[0] and images_among([basename(clue.url)]))
    return found if not any(_voc_maps(survey)) else iter(())


def _all_files(survey: Survey, _: Clue) -> dict[str, Any]:
    return {"": survey.files}


def _own_folder(survey: Survey, clue: Clue) -> dict[str, Any]:
    """The source finds its images and labels again, from the given folder unless that holds several sets."""
    is_alone = all(other.images == clue.images for other in survey.labels if other.each[0])
    return {"": survey.folder if is_alone else clue.images, "split": clue.split if is_alone else None}


def _coco(survey: Survey, clue: Clue) -> dict[str, Any]:
    starts_at_top = basename(clue.url) == "result.json" or b'"JPEGImages' in survey.head_of(clue.url)
    return {"": folder_of(clue.url) if starts_at_top else clue.images, "annotations": clue.url}


def _voc(survey: Survey, clue: Clue) -> dict[str, Any]:
    listed = {"": folder_of(folder_of(folder_of(clue.url))), "split": clue.split}
    is_map = re.search(r"(?i)/Segmentation(Class[^/]*/|/[^/]*$)", redact(clue.url))
    return (_own_folder(survey, clue) if clue.each[0] else listed) | {"segmentation": bool(is_map)}


def _annotated(_: Survey, clue: Clue) -> dict[str, Any]:
    own = folder_of(clue.url) if basename(clue.url).endswith("-asset.json") else clue.url  # VoTT has many
    return {"": clue.images, "annotations": folder_of(clue.each[0]) or own}


def _paired(_: Survey, clue: Clue) -> dict[str, Any]:
    plain = [re.sub(r"/\*\.\w+(?=$|\?|::)", "", pattern) for pattern in clue.each]
    mask, image = plain if plain[0] != plain[1] else clue.each
    return {"": {"image": image, "mask": mask}}


_yolo_lines = _labels(r"\.txt$", YOLO_LINE.search)
_yolo_lists = _lists(r"/(?P<split>[^/]*(train|val|test)[^/]*)\.txt$", _yolo_lines, is_list)
_voc_xml = _labels(r"\.xml$", re.compile(b"<annotation[ >]").search)
_voc_maps = _labels(r"/SegmentationClass(PNG)?/", bool)
_image_lists = _labels(r"\.([ct]sv|jsonl)$", lambda head: not tool_of(head))
LAYOUTS = [
    Layout("pack", "pack.Packed", _manifest("pack.json"), rank=2),
    Layout("pack", "pack.Packed", _manifest("unfinished/pack-plan.json"), rank=2),  # which refuses it
    Layout(
        "pack", "pack.packed.open_packs", _files(r"^pack\.json$|^[^/]*\.beton$", looks_like_beton), _all_files
    ),
    Layout("LeRobot", "episodes.LeRobot", _manifest("meta/info.json"), rank=2),
    Layout("MDS", "MDS", _manifest("index.json", _is_mds), rank=2),
    Layout("MDS", "MDS", _files(r"shard\.\d+\.mds", _is_mds)),
    Layout("tar shards", "WebDataset", _files(f"^[^/]*{_TAR}", looks_like_tar)),
    Layout("TFRecord", "TFRecord", _files(r"^[^/]*\.(tfrec(ords?)?|record)\b", looks_like_tfrecord)),
    Layout("table", "Table", _files(r"\.(parquet|parq|pq|arrows?|feather|ipc)$", _is_table, unless=_TAR)),
    Layout("table", "Table", _files(r"\.([ct]sv|jsonl|ndjson)(\.\w+)?$", unless=_NO_TEXT), rank=0),
    Layout("event recordings", "events.Recordings", _recordings),
    Layout("image files", "vision.sources.folder.ImageFiles", _image_files, _all_files),
    Layout("COCO", "vision.Coco", _labels(r"instances_[^/]*\.json$", _is_coco), _coco),
    Layout("COCO", "vision.Coco", _labels(r"\.json$", _is_coco), _coco),
    Layout("YOLO", "vision.Yolo", _descriptions, lambda _, clue: {"": clue.url, "split": clue.split}),
    Layout("YOLO", "vision.Yolo", _yolo_lists),
    Layout("YOLO", "vision.Yolo", _yolo_lines, _own_folder),
    Layout("VOC", "vision.Voc", _lists(_VOC_LIST.format("Main"), _voc_xml), _voc),
    Layout("VOC", "vision.Voc", _voc_xml, _voc),
    Layout("VOC", "vision.Voc", _lists(_VOC_LIST.format("Segmentation"), _voc_maps), _voc),
    Layout("VOC", "vision.Voc", _voc_maps, _voc),
    Layout("labelling tool", "vision.Annotated", _labels(r"\.(json|xml|csv)$", tool_of), _annotated),
    Layout("label maps", "vision.Paired", _label_maps, _paired),
    Layout(
        "image list", "vision.ImageList", _image_lists, lambda _, clue: {"": clue.url, "root": clue.images}
    ),
    Layout("class folders", "vision.ImageFolder", lambda survey: survey.image_folders(True)),
    Layout("images", "vision.ImageFolder", lambda survey: survey.image_folders(False), rank=0),
]


class Match(NamedTuple):
    layout: Layout
    clue: Clue
    arguments: dict[str, Any]  # the first has no name

    def open(self) -> Source:
        source = pkgutil.resolve_name(f"flash_data:{self.layout.source}")
        return source(self.arguments[""], **{name: value for name, value in self.arguments.items() if name})

    @property
    def call(self) -> str:
        written = (f"{name}={value!r}".removeprefix("=") for name, value in self.arguments.items() if value)
        return f"fd.{self.layout.source}({', '.join(written)})"

    @property
    def why(self) -> str:
        doubt = f", but {self.clue.doubt}" if self.clue.doubt else ""
        return f"{self.layout.name}, by {basename(self.clue.url)}{doubt}"


def recognise(urls: Urls) -> Match:
    """The one layout that the paths have. Raises DataError, with the calls that would open them."""
    survey = Survey(urls)
    found: dict[str, Match] = {}
    for layout in LAYOUTS:
        if not any(other.name == layout.name or other.rank == 2 for other, _, _ in found.values()):
            for clue in layout.evidence(survey):
                match = Match(layout, clue, layout.arguments(survey, clue))
                found.setdefault(match.call, match)
    matches = sorted(found.values(), key=lambda match: -match.layout.rank)
    best = [match for match in matches if match.layout.rank == matches[0].layout.rank]
    splits = {split_of(m.clue.split) or m.clue.split: m for m in reversed(matches) if m.clue.split}
    advice = ""
    if len(splits) > 1:
        best = [splits[name] for name in sorted(splits, key=lambda name: (name != "train", name))]
        cause = f"it has the splits {', '.join(str(match.clue.split) for match in best)}"
        advice = f"give one split, such as {best[0].clue.images}, or " * (
            best[0].clue.images not in ("", best[1].clue.images)
        )
    elif not matches:
        raise _unknown(survey)
    elif len(best) > 1 or best[0].clue.doubt:
        best = best if len(best) > 1 else matches
        cause = f"its layout is not clear ({'; '.join(match.why for match in best[:_FEW])})"
    elif best[0].clue.images and not best[0].clue.split and len(lists := survey.lists) > 1:
        cause = (
            f"{basename(lists[0].url)} and {basename(lists[1].url)} list splits, which would be read as one"
        )
    else:
        return best[0]
    fix = f"{advice}write {' or '.join(match.call for match in best[:_FEW])}"
    raise DataError(cause, file=redact(survey.urls[0]), fix=scrub(fix, survey.urls[0]))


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
