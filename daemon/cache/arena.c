#include "daemon/cache/arena.h"

#include "proto/bounds.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define PAGE ((uint64_t)4096)
#define REGION_BYTES (16 * MIB)
#define REGION_PAGES (REGION_BYTES / PAGE)
#define LARGEST_SHARED (REGION_BYTES / 4)

struct region {
    uint8_t *base;
    unsigned number; /* ARENA_NUMBERED for none. */
    uint32_t used;
    uint32_t longest; /* No run of free pages is longer. */
    uint64_t taken[REGION_PAGES / 64];
};

static struct region **regions_of(const struct arena *arena, size_t *count) {
    *count = BUFFER_COUNT(arena->regions, struct region *);
    return arena->regions.data;
}

static bool is_in_region(uint64_t size) {
    return size >= ARENA_ALIGNED_FROM && size <= LARGEST_SHARED;
}

uint64_t arena_cost(uint64_t size) {
    return round_up(size, size < ARENA_ALIGNED_FROM ? 16 : PAGE);
}

/* The first page from `page` on that is taken, or that is free. REGION_PAGES if there is none. */
static uint64_t next_page(const struct region *region, uint64_t page, bool taken) {
    for (; page < REGION_PAGES; page = (page | 63) + 1) {
        uint64_t word = (taken ? region->taken[page / 64] : ~region->taken[page / 64]) >> page % 64;
        if (word)
            return page + (uint64_t)__builtin_ctzll(word);
    }
    return REGION_PAGES;
}

static void flip(struct region *region, uint64_t first, uint64_t pages) {
    for (uint64_t page = first; page < first + pages; page++)
        region->taken[page / 64] ^= (uint64_t)1 << page % 64;
}

static uint8_t *take_from(struct region *region, uint64_t pages) {
    for (uint64_t end = 0; pages <= region->longest && end < REGION_PAGES;) {
        uint64_t first = next_page(region, end, false);
        end = next_page(region, first, true);
        if (end - first >= pages) {
            flip(region, first, pages);
            region->used += (uint32_t)pages;
            return region->base + first * PAGE;
        }
    }
    region->longest = (uint32_t)min_u64(region->longest, pages - 1);
    return NULL;
}

/* The number of regions that start at or before `address`. */
static size_t regions_up_to(const struct arena *arena, const uint8_t *address) {
    size_t low = 0, high;
    struct region **regions = regions_of(arena, &high);
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if ((uintptr_t)regions[middle]->base <= (uintptr_t)address)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static uint8_t *map_region(void) {
    uint8_t *area = mmap(NULL, REGION_BYTES + HUGE_PAGE, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (area == MAP_FAILED)
        return NULL;
    /* The highest aligned place, so that the kernel can join it to the map above. */
    size_t before = HUGE_PAGE - (uintptr_t)area % HUGE_PAGE;
    munmap(area, before);
    if (before < HUGE_PAGE)
        munmap(area + before + REGION_BYTES, HUGE_PAGE - before);
    madvise(area + before, REGION_BYTES, MADV_HUGEPAGE);
    madvise(area + before, REGION_BYTES, MADV_DONTDUMP);
    return area + before;
}

static void renew_serial(struct arena *arena, const struct region *region, bool is_gone) {
    if (region->number == ARENA_NUMBERED)
        return;
    arena->last_serial++;
    arena->serials[region->number] = is_gone ? 0 : arena->last_serial;
}

static struct region *add_region(struct arena *arena) {
    struct region *region = calloc(1, sizeof *region);
    if (!region || !buffer_reserve(&arena->regions, sizeof(struct region *)) ||
        !(region->base = map_region())) {
        free(region);
        return NULL;
    }
    region->longest = REGION_PAGES;
    while (region->number < ARENA_NUMBERED && arena->serials[region->number])
        region->number++;
    renew_serial(arena, region, false);
    size_t count, at = arena->rover = regions_up_to(arena, region->base);
    struct region **regions = regions_of(arena, &count);
    memmove(regions + at + 1, regions + at, (count - at) * sizeof(struct region *));
    arena->regions.size += sizeof(struct region *);
    return regions[at] = region;
}

uint8_t *arena_take(struct arena *arena, uint64_t size) {
    if (size < ARENA_ALIGNED_FROM)
        return malloc(size);
    if (!is_in_region(size))
        return aligned_alloc(PAGE, arena_cost(size));
    size_t count;
    struct region **regions = regions_of(arena, &count);
    for (size_t i = 0; i < count; i++, arena->rover++) {
        uint8_t *frame = take_from(regions[arena->rover %= count], divide_up(size, PAGE));
        if (frame)
            return frame;
    }
    struct region *region = add_region(arena);
    return region ? take_from(region, divide_up(size, PAGE)) : NULL;
}

static struct region *region_of(const struct arena *arena, const uint8_t *frame) {
    return ((struct region **)arena->regions.data)[regions_up_to(arena, frame) - 1];
}

struct arena_region arena_region_of(const struct arena *arena, const uint8_t *frame,
                                    uint64_t size) {
    const struct region *region = frame && is_in_region(size) ? region_of(arena, frame) : NULL;
    if (!region || region->number == ARENA_NUMBERED)
        return (struct arena_region){0};
    return (struct arena_region){arena->serials[region->number], region->number, region->base,
                                 REGION_BYTES};
}

void arena_give(struct arena *arena, uint8_t *frame, uint64_t size) {
    if (!frame || !is_in_region(size)) {
        free(frame);
        return;
    }
    struct region *region = region_of(arena, frame);
    flip(region, (uint64_t)(frame - region->base) / PAGE, divide_up(size, PAGE));
    region->used -= (uint32_t)divide_up(size, PAGE);
    region->longest = REGION_PAGES - region->used;
}

void arena_trim(struct arena *arena, uint64_t keep) {
    size_t count, kept = 0;
    struct region **regions = regions_of(arena, &count);
    if (count <= divide_up(keep, REGION_BYTES))
        return;
    for (size_t i = 0; i < count; i++) {
        if (regions[i]->used || kept + count - i <= divide_up(keep, REGION_BYTES)) {
            regions[kept++] = regions[i];
            continue;
        }
        munmap(regions[i]->base, REGION_BYTES);
        renew_serial(arena, regions[i], true);
        free(regions[i]);
    }
    arena->regions.size = kept * sizeof(struct region *);
}

void arena_purge(struct arena *arena) {
    size_t count;
    struct region **regions = regions_of(arena, &count);
    for (size_t i = 0; i < count; i++) {
        for (uint64_t at = 0; at < REGION_BYTES; at += HUGE_PAGE) {
            if (next_page(regions[i], at / PAGE, true) < (at + HUGE_PAGE) / PAGE)
                continue;
            madvise(regions[i]->base + at, HUGE_PAGE, MADV_DONTNEED);
            renew_serial(arena, regions[i], false);
        }
    }
}

void arena_destroy(struct arena *arena) {
    arena_trim(arena, 0);
    buffer_free(&arena->regions);
}
