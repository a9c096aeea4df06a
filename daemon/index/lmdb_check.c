/* The structs are those of LMDB's data format 1 on a 64-bit machine, for tables without duplicates.
 */
#include "daemon/index/lmdb_check.h"

#include "daemon/base/task.h"
#include "proto/bounds.h"
#include "proto/key.h"

#include <endian.h>
#include <inttypes.h>
#include <lmdb.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAGIC 0xbeefc0de
#define META_PAGES 2
#define LARGEST_PAGE 32768
#define MAX_DEPTH 32
#define LONGEST_KEY 511
#define NO_ROOT UINT64_MAX
#define KEY_FLAGS 0x7e /* Those of mdb_dbi_open() that a table keeps. */

enum { PAGE_BRANCH = 1, PAGE_LEAF = 2, PAGE_OVERFLOW = 4 };
enum { NODE_OVERFLOWS = 1, NODE_TABLE = 2 };
enum kind { FREE_PAGES, TABLES, RECORDS };

struct page {
    uint64_t number;
    uint16_t unused, flags;
    union {
        struct {
            uint16_t lower, upper; /* The gap between the nodes' offsets and the nodes. */
        };
        uint32_t span; /* Of an overflow. */
    };
};

struct node {
    uint32_t size; /* In a branch, this and `flags` are the child's page. */
    uint16_t flags, key_size;
};

struct root {
    uint32_t page_size; /* Only in the first. */
    uint16_t flags, depth;
    uint64_t page_counts[3], entries, page;
};

struct meta {
    struct page header;
    uint32_t magic, format;
    uint64_t address, map_size;
    struct root free_pages, tables;
    uint64_t last_page, commit;
};

struct walk {
    int fd;
    const char *const *names;
    unsigned spared;
    uint64_t page_size, pages;
    uint8_t *claimed; /* A bit for each page: it is in one tree, or free, and never both. */
    uint64_t free_pages, last_freeing_commit, pages_read;
    struct error *err;
};

struct tree {
    enum kind kind;
    uint64_t entries;
    /* The last key met, and whether it was a branch's, which the next may equal. */
    uint8_t last[LONGEST_KEY];
    size_t last_size;
    bool last_is_bound;
};

static int broken(const struct walk *walk, uint64_t page) {
    return FAIL(walk->err, CODE_DAMAGED,
                "the index file is damaged at page %" PRIu64
                "; restore the dataset's folder from a copy, or remove the dataset",
                page);
}

static int truncated(const struct walk *walk) {
    return FAIL(walk->err, CODE_DAMAGED, "the index file is truncated");
}

static int fetch(const struct walk *walk, uint64_t offset, void *out, size_t size) {
    ssize_t got = pread(walk->fd, out, size, (off_t)offset);
    if (got < 0)
        return FAIL_ERRNO(walk->err, "cannot read the index");
    return (size_t)got == size ? CODE_OK : truncated(walk);
}

static bool claim(uint8_t *bits, uint64_t first, uint64_t count) {
    for (uint64_t i = first; i < first + count; i++) {
        if (bits[i / 8] >> (i % 8) & 1)
            return false;
        bits[i / 8] |= (uint8_t)(1 << (i % 8));
    }
    return true;
}

static bool claim_pages(struct walk *walk, uint64_t first, uint64_t count) {
    return first >= META_PAGES && span_fits(first, count, walk->pages) &&
           claim(walk->claimed, first, count);
}

static uint64_t word_at(const uint8_t *bytes, size_t index) {
    uint64_t word;
    memcpy(&word, bytes + index * sizeof word, sizeof word);
    return word;
}

static bool follows(struct walk *walk, struct tree *tree, struct key key, bool is_bound) {
    uint64_t number;
    if (tree->kind == FREE_PAGES) {
        if (key.size != sizeof number)
            return false;
        walk->last_freeing_commit = word_at(key.bytes, 0);
        number = htobe64(walk->last_freeing_commit);
        key.bytes = (const uint8_t *)&number;
    }
    int order = key_compare(key, (struct key){tree->last, tree->last_size});
    bool good = order > 0 || (order == 0 && tree->last_is_bound && !is_bound);
    memcpy(tree->last, key.bytes, key.size);
    tree->last_size = key.size;
    tree->last_is_bound = is_bound;
    return good;
}

/* A count, then that many pages in falling order. */
static bool claim_free_list(struct walk *walk, const uint8_t *list, size_t size) {
    if (size < sizeof(uint64_t) || word_at(list, 0) >= size / sizeof(uint64_t))
        return false;
    for (size_t i = 1; i <= word_at(list, 0); i++, walk->free_pages++)
        if (!claim_pages(walk, word_at(list, i), 1) ||
            (i > 1 && word_at(list, i) > word_at(list, i - 1)))
            return false;
    return true;
}

static int check_overflow(struct walk *walk, enum kind kind, uint64_t number, size_t size) {
    struct page page;
    if (number >= walk->pages)
        return broken(walk, number);
    TRY(fetch(walk, number * walk->page_size, &page, sizeof page));
    if (page.number != number || page.flags != PAGE_OVERFLOW ||
        sizeof page + size > page.span * walk->page_size || !claim_pages(walk, number, page.span))
        return broken(walk, number);
    if (kind != FREE_PAGES)
        return CODE_OK;
    uint8_t *list = malloc(size + 1);
    int code = list ? fetch(walk, number * walk->page_size + sizeof page, list, size)
                    : FAIL_MEMORY(walk->err);
    if (code == CODE_OK && !claim_free_list(walk, list, size))
        code = broken(walk, number);
    free(list);
    return code;
}

// NOLINTBEGIN(misc-no-recursion): two trees deep, and each at most MAX_DEPTH.
static int check_tree(struct walk *walk, enum kind kind, struct root root, uint64_t from);
static int check_page(struct walk *walk, struct tree *tree, uint64_t number, unsigned depth);

static int check_value(struct walk *walk, enum kind kind, struct node node, struct key key,
                       uint64_t page) {
    const uint8_t *value = key.bytes + key.size;
    struct root root;
    if (kind != TABLES && node.flags == NODE_OVERFLOWS)
        return check_overflow(walk, kind, word_at(value, 0), node.size);
    if (kind != TABLES)
        return node.flags == 0 && (kind == RECORDS || claim_free_list(walk, value, node.size))
                   ? CODE_OK
                   : broken(walk, page);
    if (node.flags != NODE_TABLE || node.size != sizeof root)
        return broken(walk, page);
    memcpy(&root, value, sizeof root);
    for (size_t i = 0; walk->names[i]; i++)
        if (strlen(walk->names[i]) == key.size && memcmp(walk->names[i], key.bytes, key.size) == 0)
            return walk->spared >> i & 1 ? CODE_OK : check_tree(walk, RECORDS, root, page);
    return broken(walk, page);
}

static int check_nodes(struct walk *walk, struct tree *tree, const struct page *page,
                       unsigned depth) {
    const uint8_t *bytes = (const uint8_t *)page;
    const uint16_t *offsets = (const uint16_t *)(page + 1);
    uint8_t taken[LARGEST_PAGE / 16] = {0}; /* A bit for every two bytes. */
    bool is_leaf = depth == 1;
    for (size_t i = 0; i < (page->lower - sizeof *page) / 2; i++) {
        struct node node;
        size_t at = offsets[i];
        if (at % 2 || at < page->upper || !span_fits(at, sizeof node, walk->page_size))
            return broken(walk, page->number);
        memcpy(&node, bytes + at, sizeof node);
        struct key key = {bytes + at + sizeof node, node.key_size};
        size_t size = sizeof node + key.size;
        if (is_leaf)
            size += node.flags & NODE_OVERFLOWS ? sizeof(uint64_t) : node.size;
        /* A branch's first key is never looked at. */
        if (key.size > LONGEST_KEY || !span_fits(at, size, walk->page_size) ||
            !claim(taken, at / 2, divide_up(size, 2)) ||
            ((is_leaf || i) && !follows(walk, tree, key, !is_leaf)))
            return broken(walk, page->number);
        tree->entries += is_leaf;
        TRY(is_leaf ? check_value(walk, tree->kind, node, key, page->number)
                    : check_page(walk, tree, node.size | (uint64_t)node.flags << 32, depth - 1));
    }
    return CODE_OK;
}

static int check_page(struct walk *walk, struct tree *tree, uint64_t number, unsigned depth) {
    if (!claim_pages(walk, number, 1))
        return broken(walk, number);
    if (tree->kind == RECORDS)
        TRY(task_advance(walk->pages_read++, walk->pages - walk->free_pages, walk->err));
    struct page *page = malloc(walk->page_size);
    if (!page)
        return FAIL_MEMORY(walk->err);
    size_t fewest = depth > 1 && tree->kind != FREE_PAGES ? 2 : 1;
    int code = fetch(walk, number * walk->page_size, page, walk->page_size);
    if (code == CODE_OK)
        code = page->number == number && page->flags == (depth > 1 ? PAGE_BRANCH : PAGE_LEAF) &&
                       page->lower >= sizeof *page + 2 * fewest && page->lower <= page->upper &&
                       (page->lower | page->upper) % 2 == 0 && page->upper <= walk->page_size
                   ? check_nodes(walk, tree, page, depth)
                   : broken(walk, number);
    free(page);
    return code;
}

static int check_tree(struct walk *walk, enum kind kind, struct root root, uint64_t from) {
    struct tree tree = {.kind = kind};
    if ((kind == FREE_PAGES ? (root.flags & KEY_FLAGS) != MDB_INTEGERKEY : root.flags != 0) ||
        root.depth > MAX_DEPTH || (root.depth == 0) != (root.page == NO_ROOT))
        return broken(walk, from);
    if (root.depth)
        TRY(check_page(walk, &tree, root.page, root.depth));
    return tree.entries == root.entries ? CODE_OK : broken(walk, from);
}
// NOLINTEND(misc-no-recursion)

/* LMDB need not have written the last pages if they are free. */
static int check_commit(struct walk *walk, const struct meta *meta, uint64_t file_pages,
                        bool with_tables) {
    if (meta->last_page / 2 > file_pages + 1024)
        return truncated(walk);
    walk->pages = meta->last_page + 1;
    walk->claimed = calloc(walk->pages / 8 + 1, 1);
    if (!walk->claimed)
        return FAIL_MEMORY(walk->err);
    int code = check_tree(walk, FREE_PAGES, meta->free_pages, meta->commit % 2);
    if (code == CODE_OK && walk->pages > file_pages + walk->free_pages)
        code = truncated(walk);
    if (code == CODE_OK && with_tables)
        code = check_tree(walk, TABLES, meta->tables, meta->commit % 2);
    free(walk->claimed);
    return code;
}

int lmdb_check(int fd, const char *const *names, unsigned spared, struct error *err) {
    struct walk walk = {.fd = fd, .names = names, .spared = spared, .err = err};
    struct meta metas[META_PAGES];
    struct stat file;
    if (fstat(fd, &file) != 0)
        return FAIL_ERRNO(err, "cannot read the index");
    for (uint64_t i = 0; i < META_PAGES; i++) {
        TRY(fetch(&walk, i * walk.page_size, &metas[i], sizeof *metas));
        uint64_t size = walk.page_size = metas[0].free_pages.page_size;
        if (metas[i].magic != MAGIC || metas[i].format != 1 || size < 4096 || size > LARGEST_PAGE ||
            (size & (size - 1)) || metas[i].free_pages.page_size != size)
            return broken(&walk, i);
    }
    uint64_t newer = metas[1].commit > metas[0].commit;
    uint64_t file_pages = (uint64_t)file.st_size / walk.page_size;
    struct walk older = {.fd = fd, .page_size = walk.page_size};
    TRY(check_commit(&walk, &metas[newer], file_pages, true));
    /* A changed commit number could have LMDB go back to the commit before, without a word. Lists
     * of free pages are filed under the commits that freed them, so they tell which came last. */
    int code = check_commit(&older, &metas[!newer], file_pages, false);
    if (code == CODE_NO_MEMORY)
        return FAIL_MEMORY(err);
    if (metas[newer].commit % 2 != newer || metas[newer].commit > INT64_MAX ||
        walk.last_freeing_commit > metas[newer].commit ||
        (code == CODE_OK && older.last_freeing_commit > walk.last_freeing_commit))
        return broken(&walk, newer);
    return CODE_OK;
}
