/* The command line: which options there are, which commands take them, and their values. */
#pragma once

#include "client/cli/report.h"

enum command_id {
    STATUS,
    LS,
    SHOW,
    KEYS,
    VERIFY,
    RM,
    RENAME,
    SHARE,
    QUOTA,
    RELEASE,
    METRICS,
    COMPACT,
    SHUFFLE,
    CAPTURE,
    IMPORT,
    EXPORT,
    COPY,
    GC,
    MOCK,
    PLAN,
    BENCH,
    FLOPS,
    DOCTOR,
    COMMANDS
};

enum option_id {
    OPT_SOCKET,
    OPT_STORE,
    OPT_JSON,
    OPT_HELP,
    OPT_VERSION,
    OPT_WATCH,
    OPT_META,
    OPT_REPAIR,
    OPT_DROP_UNREADABLE,
    OPT_FORCE,
    OPT_READ,
    OPT_WRITE,
    OPT_REVOKE,
    OPT_DROP_OLD,
    OPT_HOOKS,
    OPT_CONTEXT,
    OPT_BATCH_TOKENS,
    OPT_COLUMN,
    OPT_CONCATENATE,
    OPT_DOCUMENTS,
    OPT_SKIP_FAILED,
    OPT_REVISION,
    OPT_STORED_DTYPE,
    OPT_DEVICE,
    OPT_FORMAT,
    OPT_KEEP_MASKED,
    OPT_SQUEEZE,
    OPT_SQUEEZE_FIELDS,
    OPT_KEYS,
    OPT_LAYOUT,
    OPT_ENCODING,
    OPT_DRY_RUN,
    OPT_DECODE,
    OPT_GRACE,
    OPT_MEMORY,
    OPT_PRESET,
    OPT_SAMPLES,
    OPT_WIDTH,
    OPT_TOKENS,
    OPT_MODEL,
    OPT_HIDDEN,
    OPT_FFN,
    OPT_LAYERS,
    OPT_LATENT,
    OPT_PACKED,
    OPT_TEXT_TOKENS,
    OPT_LOADER,
    OPT_RANKS,
    OPT_BATCH_SIZE,
    OPT_GLOBAL_BATCH_SIZE,
    OPT_FIELDS,
    OPT_SEED,
    OPT_DTYPE,
    OPT_WINDOW,
    OPT_BLOCK,
    OPT_NO_SHUFFLE,
    OPT_KEEP_LAST,
    OPT_SKIP_FIRST,
    OPT_PAD,
    OPT_MAX_TOKENS,
    OPT_BY,
    OPT_PACKS_PER_STEP,
    OPT_EFFECTIVE_BATCH_SIZE,
    OPT_MAX_SAMPLES,
    OPT_PADDED,
    OPT_SKIP_OVERSIZE,
    OPT_BALANCE,
    OPT_STACK,
    OPT_PATCH,
    OPT_PAD_MULTIPLE,
    OPT_CONTEXT_PARALLEL,
    OPT_GPUS,
    OPT_STEP_TIME,
    OPT_SECONDS,
    OPTIONS,
};

/* All zeros if the option is absent. A flag's number is 1. */
struct value {
    bool given;
    char *text;
    uint64_t number, triple[3];
    double real;
};

struct invocation {
    enum command_id command;     /* COMMANDS for none. */
    const char *name, *new_name; /* The first and the second argument. */
    const char *target;          /* The third. */
    const char *location; /* What was given, if `name` is the daemon's name for a location. */
    uint64_t quota_bytes;
    struct value values[OPTIONS];
};

/* Runs a command, and gives its report as text to free(). */
typedef int command_runner(latentd_client *client, struct invocation *call, char **json,
                           struct error *err);

/* Fills in as much as it can even on failure. */
int invocation_parse(struct invocation *call, int argc, char **argv, struct error *err);
void invocation_print_help(enum command_id only);

struct names {
    const char *items[MAX_FIELDS + 1]; /* One too many, for the daemon to refuse. */
    size_t count;
};

/* Cuts `text`, which may be NULL, at its commas. */
void split_names(char *text, struct names *names);

const char *command_name(enum command_id command);
const char *option_name(enum option_id option);
/* The daemon and the library name options as Python does. This puts our flags in their place. */
void reword_with_flags(const char *message, char *out, size_t capacity);

/* Gives an option a number unless the user did. */
static inline void invocation_default(struct invocation *call, enum option_id option,
                                      uint64_t number) {
    if (!call->values[option].given)
        call->values[option].number = number;
}

/* The parser keeps these within 32 bits. */
static inline void invocation_patch(const struct invocation *call, uint32_t patch[3]) {
    for (int axis = 0; axis < 3; axis++)
        patch[axis] = (uint32_t)call->values[OPT_PATCH].triple[axis];
}
