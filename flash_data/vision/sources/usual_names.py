"""What the names of folders and files say about images and their labels."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import lru_cache

from flash_data.sources.split_names import is_split, split_of, words_of

_IMAGES = r"(jpeg|png|left)?(images?|imgs?)(8bit|_dir|_?\d+)?|data|obj|jpg"
_MAPS = r"masks?|seg(mentation)?s?|gts?|(ground)?truth|trimaps|manual|targets?"
_LABELS = rf"{_MAPS}|labels?|ann(ot|otations?|s)?|xmls?|jsons?"
_OTHERS = r"photos?|rgb|frames|inputs?|jpeg|png|dir|class|fine|coarse|ground|txt"
_ROLES = re.compile(f"{_IMAGES}|{_LABELS}|{_OTHERS}")
_ENDING = (
    r"gt[a-z]+_label[a-z]+|leftImg8bit|masks?|seg(?:mentation)?|labels?|gt|L|image|img|rgb|sat|jpe?g|png"
)
PREVIEWS = re.compile(r"(?i)(assets|docs|figures|media|previews)(/|$)")  # a README's pictures
VOC_MAPS = "/SegmentationClass(PNG)?/"
_NAME = re.compile(rf"(?is)((?:mask|label|gt|image|img)[-_]?)?(.*?)([-_.](?:{_ENDING}))?(\.\w+)\Z")


def _words(path: str) -> list[str]:
    return words_of(re.sub(r"leftImg8bit|1st|2nd|(?=annot\b)", " ", path))  # as in trainannot


@lru_cache(4096)
def key_of(path: str) -> tuple[str, ...]:
    """What partners share: just "train" for images/train, train/labels and train_masks."""
    return tuple(split_of(word) or word for word in _words(path) if not _ROLES.fullmatch(word))


@lru_cache(4096)
def says_labels(path: str) -> bool:
    return any(re.fullmatch(_LABELS, word) for word in _words(path))


def says_images(name: str) -> bool:
    return bool(re.fullmatch(_IMAGES, name.lower()))


def is_no_class(name: str) -> bool:
    return says_images(name) or is_split("".join(key_of(name)))


def parts_of(names: list[str]) -> Iterator[tuple[str, str, str]]:
    """Each name, what its sample's files share, and the pattern that has * for that."""
    found = [(name, *_NAME.findall(name)[0]) for name in names]
    jpegs = {shared for _, _, shared, _, extension in found if extension.lower().startswith(".jp")}
    for name, start, shared, end, extension in found:
        # Any ending pairs a PNG with a JPEG beside it, as in 7_left.png and 7.jpg.
        photo, mark, ending = shared.rpartition("_")
        if photo in jpegs and extension.lower() == ".png" and not ending.isdigit():
            shared, end = photo, mark + ending + end
        yield name, shared, f"{start}*{end}{extension.lower()}"


def names_in(head: bytes) -> set[str]:
    """A text's cells and words. Bare numbers count only in a first column of ids."""
    text = head.decode(errors="replace")
    cells = re.split(r"[\r\n\t,;\"<>/\\]", text) + re.split(r"[\s/\\]", text)
    has_ids = re.match(r"(?i)[^,;\s]*(id|image|img|file|name)", text)
    ids = re.findall(r"(?m)^\W?(\d+)\b", text) if has_ids else []
    return {cell for cell in cells if not cell.isdigit()}.union(ids)
