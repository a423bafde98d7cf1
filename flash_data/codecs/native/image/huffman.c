/* Builds the look-up tables of huffman.h, and keeps the latest. */
#include "huffman.h"

#define CACHED_TABLES 10

struct HuffmanCache {
    Huffman tables[CACHED_TABLES];
    uint64_t clock;
};

/* A code with its sign, if it has one, is all that a window must hold of its last symbol. */
typedef struct {
    unsigned pattern, width;
    Window window;
} Head;

/* Fills all but the windows, and lists the heads in their order. Gives their count, or -1 for a bad table. */
static int build_codes(Huffman *table, unsigned width, Head *heads) {
    int index = 16, count = 0;
    uint32_t code = 0;
    memset(table->codes, 0, sizeof table->codes);
    for (unsigned length = 1; length <= 16; length++, code <<= 1) {
        table->offsets[length] = index - (int32_t)code;
        for (int left = table->spec[length - 1]; left; left--, code++) {
            unsigned symbol = table->spec[index++], size = table->is_ac ? symbol & 15 : symbol;
            if (code >> length || size > MAX_VALUE_BITS) return -1;
            for (unsigned at = 0; length <= 8 && at < 256u >> length; at++)
                table->codes[(code << (8 - length)) + at] = (uint16_t)(length << 8 | symbol);
            unsigned signs = size > 0, bits = length + size;
            if (length + signs > width || bits > TURN_BITS) continue;
            for (unsigned positive = 0; positive <= signs; positive++) {
                Window window = {.bits = (uint8_t)bits, .step = (uint8_t)step_of(table, symbol),
                                 .offset = (uint16_t)(-(code << size) - (positive ? 0 : (1u << size) - 1))};
                heads[count++] = (Head){code << signs | positive, length + signs, window};
            }
        }
        table->limits[length] = code << (16 - length);
    }
    return count;
}

INLINE void fill(Window *windows, unsigned width, const Head *head, Window window) {
    unsigned spare = width - head->width;
    windows += head->pattern << spare;
    for (size_t at = 0; at < (size_t)1 << spare; at++) memcpy(windows + at, &window, sizeof window);
}

/* Fills the windows that start with the whole symbols of `before`, whose bits are `pattern`. */
static void add_symbols(Window *windows, const Head *heads, Window before, unsigned pattern) {
    unsigned width = AC_WINDOW - before.bits;
    for (const Head *head = heads; head->width <= width + 1; head++) {
        Window window = before, own = head->window;
        window.bits += own.bits, window.step += own.step;
        if (head->width > width || window.bits > TURN_BITS) continue;
        window.offset = (uint16_t)(own.offset - (pattern << own.bits));
        fill(windows + (pattern << width), width, head, window);
        if (window.step > LEADING || window.bits + heads->width > AC_WINDOW || own.bits - head->width > 6) continue;
        unsigned first = head->pattern << (own.bits - head->width), end = (head->pattern + 1) << (own.bits - head->width);
        for (unsigned bits = first; bits < end; bits++) {
            window.leading[window.step - 1] = (int8_t)(bits + own.offset);
            add_symbols(windows, heads, window, pattern << own.bits | bits);
        }
    }
}

static int build(Huffman *table) {
    Head heads[2 * 256 + 1];
    unsigned width = table->is_ac ? AC_WINDOW : DC_WINDOW;
    int count = build_codes(table, width, heads);
    if (count < 0) return 0;
    heads[count].width = 2 * AC_WINDOW; /* ends the list */
    Window *single = table->is_ac ? table->late_windows : table->windows;
    memset(single, 0, sizeof *single << width);
    for (const Head *head = heads; head < heads + count; head++) fill(single, width, head, head->window);
    if (!table->is_ac) return 1;
    memset(table->windows, 0, sizeof table->windows);
    add_symbols(table->windows, heads, (Window){{0}}, 0);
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
