/* A file's EXIF orientation, as Pillow reads it. Whatever is unusual is left to Pillow. */
#include "image.h"

enum { ORIENTATION_TAG = 0x0112, SHORT = 3, ENTRY_BYTES = 12 };

static size_t number(const uint8_t *at, int bytes, int is_big_endian) {
    size_t value = 0;
    for (int index = 0; index < bytes; index++) value = value << 8 | at[is_big_endian ? index : bytes - 1 - index];
    return value;
}

static int starts_with(const uint8_t *data, size_t size, const char *start, size_t length) {
    return size >= length && !memcmp(data, start, length);
}

/* EXIF has the layout of a TIFF file. */
void read_exif(const uint8_t *data, size_t size, Orientation *found) {
    while (starts_with(data, size, "Exif\0", 6)) data += 6, size -= 6;
    if (found->exif != ABSENT) return;
    if (starts_with(data, size, "II+", 3) || starts_with(data, size, "MM\0+", 4)) found->exif = ASK_PILLOW; /* BigTIFF */
    int big = starts_with(data, size, "MM\0*", 4);
    if (size < 8 || !(big || starts_with(data, size, "II*", 4))) return;
    size_t first = number(data + 4, 4, big);
    if (first > size - 2) return;
    size_t count = MIN(number(data + first, 2, big), (size - first - 2) / ENTRY_BYTES);
    for (const uint8_t *entry = data + first + 2; count--; entry += ENTRY_BYTES) {
        if (number(entry, 2, big) != ORIENTATION_TAG) continue;
        int value = (int)number(entry + 8, 2, big);
        int is_usual = number(entry + 2, 2, big) == SHORT && number(entry + 4, 4, big) == 1;
        found->exif = !is_usual ? ASK_PILLOW : value >= 2 && value <= 8 ? value : 1;
        return;
    }
}

/* XMP counts only where EXIF has no orientation. */
void read_xmp(const uint8_t *data, size_t size, Orientation *found) {
    const uint8_t *end = data + size;
    for (const uint8_t *at = data; found->exif == ABSENT && (at = memchr(at, 'O', (size_t)(end - at))); at++) {
        size_t left = (size_t)(end - at);
        if (!starts_with(at, left, "Orientation", 11)) continue;
        if (!starts_with(at + 11, left - 11, "=\"1", 3) && !starts_with(at + 11, left - 11, ">1", 2)) found->may_have_other = 1;
        return;
    }
}

static void read_png(const uint8_t *data, size_t size, Orientation *found) {
    for (size_t at = 8, length; size - at >= 12 && (length = number(data + at, 4, 1)) <= size - at - 12; at += 12 + length) {
        const uint8_t *kind = data + at + 4, *body = kind + 4;
        if (!memcmp(kind, "eXIf", 4)) read_exif(body, length, found);
        else if (starts_with(body, length, "XML:com.adobe.xmp\0", 19)) read_xmp(body, length, found);
        else if (starts_with(body, length, "XML:com.adobe.xmp", 18) || starts_with(body, length, "Raw profile type exif", 22))
            found->may_have_other = 1; /* compressed */
    }
}

static void read_webp(const uint8_t *data, size_t size, Orientation *found) {
    for (size_t at = 12, length; at + 8 <= size && (length = number(data + at + 4, 4, 0)) <= size - at - 8; at += 8 + ROUND_UP(length, 2)) {
        if (!memcmp(data + at, "EXIF", 4)) read_exif(data + at + 8, length, found);
        else if (!memcmp(data + at, "XMP ", 4)) read_xmp(data + at + 8, length, found);
    }
}

int orientation_of(const uint8_t *data, size_t size) {
    Orientation found = {ABSENT, 0};
    if (size < 12) return 1;
    if (data[0] == 0xFF) jpeg_orientation(data, size, &found);
    else if (!memcmp(data, "\x89PNG", 4)) read_png(data, size, &found);
    else if (!memcmp(data + 8, "WEBP", 4)) read_webp(data, size, &found);
    else if (!memcmp(data, "II", 2) || !memcmp(data, "MM", 2)) read_exif(data, size, &found);
    else if (!memcmp(data + 4, "ftyp", 4)) return ASK_PILLOW;
    return found.exif != ABSENT ? found.exif : found.may_have_other ? ASK_PILLOW : 1;
}
