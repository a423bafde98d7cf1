/* A JPEG's markers. Whatever is unusual is UNSUPPORTED, and Pillow then has the last word on it. */
#include "jpeg.h"

enum {
    SOF0 = 0xC0, SOF1 = 0xC1, SOF2 = 0xC2, DHT = 0xC4, RST0 = 0xD0, RST7 = 0xD7, SOI = 0xD8, EOI = 0xD9,
    SOS = 0xDA, DQT = 0xDB, DRI = 0xDD, APP0 = 0xE0, APP1 = 0xE1, APP14 = 0xEE, APP15 = 0xEF, COM = 0xFE,
};

typedef struct {
    const uint8_t *at, *end, *body;
    int marker, length;
} Segments;

typedef struct {
    const uint8_t *quant[4], *huffman[2][4];
    int quant_of[3], jfif, adobe_transform;
} Tables;

static int read16(const uint8_t *at) { return at[0] << 8 | at[1]; }

static int open_segments(Segments *segments, const uint8_t *data, size_t size) {
    if (size < 4 || data[0] != 0xFF || data[1] != SOI) return 0;
    *segments = (Segments){.at = data + 2, .end = data + size};
    return 1;
}

static int next_segment(Segments *segments) {
    const uint8_t *at = segments->at;
    while (segments->end - at >= 2 && at[0] == 0xFF && at[1] == 0xFF) at++;
    if (segments->end - at < 4 || at[0] != 0xFF || at[1] < SOF0 || (at[1] >= RST0 && at[1] <= EOI)) return 0;
    int length = read16(at + 2) - 2;
    if (length < 0 || length > segments->end - at - 4) return 0;
    *segments = (Segments){at + 4 + length, segments->end, at + 4, at[1], length};
    return 1;
}

int jpeg_size(const uint8_t *data, size_t size, int *width, int *height) {
    Segments segments;
    if (!open_segments(&segments, data, size)) return 0;
    while (next_segment(&segments) && segments.marker != SOS) {
        if (segments.marker <= SOF2 && segments.length >= 6) {
            *height = read16(segments.body + 1);
            *width = read16(segments.body + 3);
            return 1;
        }
    }
    return 0;
}

void jpeg_orientation(const uint8_t *data, size_t size, Orientation *found) {
    Segments segments;
    if (!open_segments(&segments, data, size)) return;
    while (found->exif == ABSENT && next_segment(&segments)) {
        if (segments.marker == SOS) return;
        if (segments.marker != APP1 || segments.length < 6) continue;
        (memcmp(segments.body, "Exif\0", 6) ? read_xmp : read_exif)(segments.body, (size_t)segments.length, found);
    }
    found->may_have_other = 1; /* Pillow reads on past stray bytes */
}

static int read_frame(const uint8_t *body, int length, Jpeg *jpeg, Tables *tables) {
    if (jpeg->component_count || length < 6 || body[0] != 8) return 0;
    int count = body[5];
    if ((count != 1 && count != 3) || length != 6 + 3 * count) return 0;
    jpeg->height = read16(body + 1);
    jpeg->width = read16(body + 3);
    jpeg->component_count = count;
    for (int index = 0; index < count; index++) {
        const uint8_t *entry = body + 6 + 3 * index;
        int across = entry[1] >> 4, down = entry[1] & 15, most = index ? 1 : 2;
        if (across < 1 || across > most || down < 1 || down > most || entry[2] > 3) return 0;
        jpeg->components[index].id = entry[0];
        jpeg->components[index].across = count == 1 ? 1 : across;
        jpeg->components[index].down = count == 1 ? 1 : down;
        tables->quant_of[index] = entry[2];
    }
    jpeg->mcus_across = CEIL_DIV(jpeg->width, 8 * jpeg->components[0].across);
    jpeg->mcus_down = CEIL_DIV(jpeg->height, 8 * jpeg->components[0].down);
    return jpeg->height > 0 && jpeg->width > 4; /* libjpeg upsamples narrower images in another way */
}

static int read_quant(const uint8_t *body, int length, Tables *tables) {
    for (; length > 0; body += 65, length -= 65) {
        if (length < 65 || body[0] > 3) return 0;
        tables->quant[body[0]] = body + 1;
    }
    return 1;
}

static int read_huffman(const uint8_t *body, int length, Tables *tables) {
    while (length > 0) {
        if (length < 17 || body[0] >> 4 > 1 || (body[0] & 15) > 3) return 0;
        int symbols = 0;
        for (int bits = 1; bits <= 16; bits++) symbols += body[bits];
        if (symbols > 256 || length < 17 + symbols) return 0;
        tables->huffman[body[0] >> 4][body[0] & 15] = body + 1;
        body += 17 + symbols;
        length -= 17 + symbols;
    }
    return 1;
}

static int read_scan(const uint8_t *body, int length, Jpeg *jpeg, const Tables *tables) {
    int count = jpeg->component_count;
    if (!count || length != 4 + 2 * count || body[0] != count) return 0;
    for (int index = 0; index < count; index++) {
        Component *component = &jpeg->components[index];
        const uint8_t *entry = body + 1 + 2 * index, *quant = tables->quant[tables->quant_of[index]];
        if (entry[0] != component->id || entry[1] >> 4 > 3 || (entry[1] & 15) > 3) return 0;
        component->dc_spec = tables->huffman[0][entry[1] >> 4];
        component->ac_spec = tables->huffman[1][entry[1] & 15];
        if (!quant || !component->dc_spec || !component->ac_spec) return 0;
        for (int at = 0; at < 64; at++) component->quant[at] = quant[at];
    }
    if (count == 1 || tables->jfif) return 1;
    return tables->adobe_transform < 0 ? jpeg->components[0].id != 'R' : tables->adobe_transform == 1;
}

Status jpeg_parse(const uint8_t *data, size_t size, Jpeg *jpeg) {
    Segments segments;
    Tables tables = {.adobe_transform = -1};
    jpeg->component_count = jpeg->restart_interval = 0;
    if (!open_segments(&segments, data, size)) return UNSUPPORTED;
    for (int good = 1; good && next_segment(&segments);) {
        const uint8_t *body = segments.body;
        int length = segments.length, marker = segments.marker;
        if (marker == SOS) {
            jpeg->scan = segments.at;
            jpeg->end = segments.end;
            jpeg->file_size = size;
            return read_scan(body, length, jpeg, &tables) ? OK : UNSUPPORTED;
        }
        if (marker == SOF0 || marker == SOF1) good = read_frame(body, length, jpeg, &tables);
        else if (marker == DQT) good = read_quant(body, length, &tables);
        else if (marker == DHT) good = read_huffman(body, length, &tables);
        else if (marker == DRI && length == 2) jpeg->restart_interval = read16(body);
        else if (marker == APP0 && length >= 14 && !memcmp(body, "JFIF", 5)) tables.jfif = 1;
        else if (marker == APP14 && length >= 12 && !memcmp(body, "Adobe", 5)) tables.adobe_transform = body[11];
        else good = (marker >= APP0 && marker <= APP15) || marker == COM;
    }
    return UNSUPPORTED;
}

#if HAS_AVX2
/* Goes on while whole vectors hold no marker, and stops between two of the stream's bytes. */
AVX512 static void wide_unstuff(const uint8_t **from, const uint8_t *end, uint8_t **to) {
    const uint8_t *at = *from;
    uint8_t *out = *to;
    uint64_t carry = 0;
    for (; end - at > 64; at += 64) {
        __m512i bytes = _mm512_loadu_si512(at);
        uint64_t marks = _mm512_cmpeq_epi8_mask(bytes, _mm512_set1_epi8(-1)), stuffing = marks << 1 | carry;
        if (marks & _mm512_cmpneq_epi8_mask(_mm512_loadu_si512(at + 1), _mm512_setzero_si512())) break;
        _mm512_storeu_si512(out, _mm512_maskz_compress_epi8(~stuffing, bytes));
        out += __builtin_popcountll(~stuffing);
        carry = marks >> 63;
    }
    *from = at + carry, *to = out;
}
#endif

/* This pass always runs to the end marker, so a truncated file is noticed however early the crop ends. */
Status jpeg_unstuff(Workspace *workspace, const Jpeg *jpeg, size_t intervals, Stream *stream) {
    const uint8_t *at = jpeg->scan, *end = jpeg->end;
    uint8_t *data = reserve(&workspace->buffers[STREAM], (size_t)(end - at) + STREAM_PADDING), *to = data;
    size_t *starts = reserve(&workspace->buffers[RESTARTS], (intervals + 1) * sizeof *starts), found = 0;
    if (!data || !starts) return NO_MEMORY;
    starts[0] = 0;
    for (;;) {
#if HAS_AVX2
        if (use_avx512) wide_unstuff(&at, end, &to);
#endif
        const uint8_t *mark = memchr(at, 0xFF, (size_t)(end - at));
        if (!mark) return TRUNCATED;
        memcpy(to, at, (size_t)(mark - at));
        to += mark - at;
        while (mark < end && *mark == 0xFF) mark++;
        if (mark == end) return TRUNCATED;
        int marker = *mark;
        at = mark + 1;
        if (marker == 0) {
            *to++ = 0xFF;
        } else if (marker >= RST0 && marker <= RST7) {
            if (found == intervals || (size_t)(marker - RST0) != found % 8) return DAMAGED;
            starts[++found] = (size_t)(to - data);
        } else if (marker == EOI) {
            break;
        } else {
            return marker == SOI || marker < SOF0 ? DAMAGED : UNSUPPORTED;
        }
    }
    if (found + 1 < intervals) return DAMAGED;
    starts[intervals] = (size_t)(to - data);
    memset(to, 0, STREAM_PADDING);
    *stream = (Stream){data, starts, starts[intervals]};
    return OK;
}
