/* Builds the look-up tables of huffman.h, and keeps the latest. */
#include "huffman.h"

#define CACHED_TABLES 10

struct HuffmanCache {
    Huffman tables[CACHED_TABLES];
    uint64_t clock;
};

static int build_codes(Huffman *table) {
    int window = table->is_ac ? WINDOW : DC_WINDOW, index = 16;
    uint32_t code = 0;
    memset(table->codes, 0, sizeof *table->codes << window);
    for (int length = 1; length <= 16; length++, code <<= 1) {
        table->offsets[length] = index - (int32_t)code;
        for (int count = table->spec[length - 1]; count; count--, code++) {
            int symbol = table->spec[index++], spare = window - length;
            if (code >> length || (table->is_ac ? symbol & 15 : symbol) > MAX_VALUE_BITS) return 0;
            if (spare < 0) continue;
            uint16_t *codes = table->codes + (code << spare);
            for (int at = 0; at < 1 << spare; at++) codes[at] = (uint16_t)(length << 8 | symbol);
        }
        table->limits[length] = code << (16 - length);
    }
    return 1;
}

/* The entries for windows of `width` bits, given those of all narrower windows: a window is its first
 * symbol and then a narrower window. Those of `width` bits start at narrower[1 << width]. */
static void build_windows(const Huffman *table, unsigned width, const Window *narrower, Window *windows) {
    static const Window NOTHING = {.first_step = END_OF_BLOCK, .skip_first_step = END_OF_BLOCK};
    for (unsigned pattern = 0; pattern < 1u << width;) {
        unsigned code = table->codes[pattern << (WINDOW - width)], length = code >> 8, size = code & 15;
        if (!code || length > width) {
            windows[pattern++] = NOTHING;
            continue;
        }
        unsigned bits = length + size, step = step_of(code & 255);
        Window alone = {.first_step = END_OF_BLOCK, .skip_bits = (uint8_t)bits, .skip_step = (uint8_t)step};
        if (bits <= width && size < 8) {
            alone.bits = (uint8_t)bits;
            alone.step = (uint8_t)step;
            alone.first_step = step == END_OF_BLOCK ? 1 : (uint8_t)step; /* a harmless zero */
            alone.first_value = alone.value = (int8_t)top_value((uint64_t)pattern << (64 - width) << length, size);
        }
        unsigned count = 1u << (bits < width ? width - bits : 0);
        if (bits >= width || step == END_OF_BLOCK) {
            while (count--) windows[pattern++] = alone;
            continue;
        }
        for (const Window *rest = narrower + count; count--; rest++) {
            Window *window = &windows[pattern++];
            *window = alone;
            if (rest->skip_bits && step + rest->skip_first_step < LAST) {
                window->skip_bits += rest->skip_bits;
                window->skip_first_step = (uint8_t)(step + rest->skip_first_step);
                window->skip_step += rest->skip_step;
            }
            if (!alone.bits || !rest->bits) continue;
            if (width == WINDOW) { /* narrower entries hold one symbol, so this makes two */
                window->bits += rest->bits;
                window->step += rest->step;
                window->value = rest->value;
            }
        }
    }
}

static int build(Huffman *table) {
    if (!build_codes(table)) return 0;
    if (!table->is_ac) return 1;
    Window narrower[1 << WINDOW] = {{0}};
    unsigned shortest = 1;
    while (shortest < WINDOW && !table->spec[shortest - 1]) shortest++;
    for (unsigned width = 1; width + shortest <= WINDOW; width++)
        build_windows(table, width, narrower, narrower + (1 << width));
    build_windows(table, WINDOW, narrower, table->windows);
    return 1;
}

Status huffman_tables(Workspace *workspace, const uint8_t *spec, int is_ac, const Huffman **tables) {
    if (!workspace->huffman && !(workspace->huffman = calloc(1, sizeof(HuffmanCache)))) return NO_MEMORY;
    HuffmanCache *cache = workspace->huffman;
    int size = 16;
    for (int length = 0; length < 16; length++) size += spec[length];
    Huffman *oldest = cache->tables;
    for (Huffman *table = cache->tables; table < cache->tables + CACHED_TABLES; table++) {
        if (table->spec_size == size && table->is_ac == is_ac && !memcmp(table->spec, spec, (size_t)size)) {
            table->last_used = ++cache->clock;
            *tables = table;
            return OK;
        }
        if (table->last_used < oldest->last_used) oldest = table;
    }
    memcpy(oldest->spec, spec, (size_t)size);
    oldest->is_ac = is_ac;
    oldest->spec_size = build(oldest) ? size : 0;
    oldest->last_used = ++cache->clock;
    *tables = oldest;
    return oldest->spec_size ? OK : UNSUPPORTED;
}
