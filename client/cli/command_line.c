#include "client/cli/command_line.h"

#include "proto/address.h"
#include "proto/dtype.h"

#include <ctype.h>
#include <errno.h>
#include <getopt.h>
#include <stdlib.h>
#include <strings.h>

#define FIRST_FLAG 256
#define ON(command) (1U << (command))
#define ALL (ON(COMMANDS) * 2 - 1)
#define LOADERS (ON(PLAN) | ON(BENCH))
#define WAN (ON(MOCK) | ON(FLOPS))

enum kind { FLAG, TEXT, PEOPLE, COUNT, SEED, SIZE, SECONDS, TRIPLE, DTYPE, BALANCE };

static const struct {
    const char *name, *arguments, *summary;
} commands[COMMANDS] = {
    [STATUS] = {"status", "[--watch]", "Datasets, clients, streams, memory and disk"},
    [LS] = {"ls", "[LOCATION]", "List the datasets in the store, or at a location"},
    [SHOW] = {"show", "NAME", "A dataset's fields, fingerprint and versions"},
    [KEYS] = {"keys", "NAME", "A dataset's keys, one on each line"},
    [VERIFY] = {"verify", "NAME", "Check every stored byte; exits with 1 if samples are damaged"},
    [RM] = {"rm", "NAME", "Delete a dataset with all its versions, and free its disk"},
    [RENAME] = {"rename", "NAME NEW", "Give a dataset another name"},
    [SHARE] = {"share", "NAME", "Show or change who may read and write a dataset"},
    [QUOTA] = {"quota", "NAME SIZE", "Limit a dataset's disk; the size none lifts the limit"},
    [RELEASE] = {"release", "NAME CURSOR",
                 "Delete a follower's cursor, so that writers stop waiting for it"},
    [METRICS] = {"metrics", "", "The daemon's figures, as Prometheus text"},
    [COMPACT] = {"compact", "NAME", "Write a dataset again in key order, and free what is unused"},
    [SHUFFLE] = {"shuffle", "NAME NEW", "Write a dataset's rows, uniformly shuffled, as a new one"},
    [CAPTURE] = {"capture", "MODEL DATA NAME",
                 "Store a model's activations; needs the Python package"},
    [IMPORT] = {"import", "PATH NAME", "Make a dataset from files; needs the Python package"},
    [EXPORT] = {"export", "NAME DIR", "Write a dataset as files; needs the Python package"},
    [COPY] = {"copy", "SOURCE TARGET", "Copy a dataset; each side is a name or a location"},
    [GC] = {"gc", "LOCATION", "Delete the objects that no kept version needs"},
    [MOCK] = {"mock", "NAME", "Make a seeded dataset of activations or Wan 2.1 latents"},
    [PLAN] = {"plan", "NAME", "Preview a loader: steps, mixing, fill, and what it leaves out"},
    [BENCH] = {"bench", "NAME", "Measure a dataset or a preset, and say how many GPUs it feeds"},
    [FLOPS] = {"flops", "", "Sequence length and training FLOPs of Wan 2.1; needs no daemon"},
    [DOCTOR] = {"doctor", "", "Check this node and the folder of --store, and say what to fix"},
};

/* What the arguments are, of the commands that take several. */
static const char *const several[COMMANDS] = {
    [CAPTURE] = "a model, its data, and a name for the dataset",
    [QUOTA] = "the name of a dataset, and a size such as 500G or none",
    [RELEASE] = "the name of a dataset, and that of a cursor",
    [RENAME] = "the name of a dataset, and a new name",
    [SHUFFLE] = "the name of a dataset, and a new name",
    [IMPORT] = "a file or folder, and a name for the dataset",
    [EXPORT] = "the name of a dataset, and a folder",
    [COPY] = "a source and a target, each a name or a location",
};

static const struct {
    const char *name, *placeholder;
    enum kind kind;
    unsigned commands;
    const char *help;
} options[OPTIONS] = {
    [OPT_SOCKET] = {"socket", "PATH", TEXT, ALL,
                    "The daemon's socket. The default is $" SOCKET_VARIABLE
                    ", else " SYSTEM_SOCKET},
    [OPT_STORE] = {"store", "DIR", TEXT, ALL,
                   "The daemon of this store, which is started if need be"},
    [OPT_JSON] = {"json", "", FLAG, ALL, "Print one line of JSON"},
    [OPT_HELP] = {"help", "", FLAG, ALL, "With a command, its options"},
    [OPT_VERSION] = {"version", "", FLAG, ALL, "The version of latentctl"},
    [OPT_WATCH] = {"watch", "", FLAG, ON(STATUS), "Print it again every second"},
    [OPT_META] = {"meta", "", FLAG, ON(KEYS), "Also each sample's meta, after a tab"},
    [OPT_REPAIR] = {"repair", "", FLAG, ON(VERIFY), "Commit a version without the damaged samples"},
    [OPT_DROP_UNREADABLE] = {"drop-unreadable", "", FLAG, ON(VERIFY),
                             "With --repair, also without those whose files are lost"},
    [OPT_FORCE] = {"force", "", FLAG, ON(RM), "Even if it is in use. Its loaders and writers fail"},
    [OPT_READ] = {"read", "A,B", PEOPLE, ON(SHARE), "Who may read: users, @groups, or everyone"},
    [OPT_WRITE] = {"write", "A,B", PEOPLE, ON(SHARE), "Who may read and write"},
    [OPT_REVOKE] = {"revoke", "A,B", PEOPLE, ON(SHARE), "Whose grants to take back"},
    [OPT_DROP_OLD] = {"drop-old-versions", "", FLAG, ON(COMPACT),
                      "Keep only the newest. States saved on others will not load"},
    [OPT_HOOKS] = {"hooks", "A=MODULE", TEXT, ON(CAPTURE),
                   "Fields from modules' outputs, or from MODULE:input"},
    [OPT_CONTEXT] = {"context", "N", TEXT, ON(CAPTURE), "The most tokens in a sample"},
    [OPT_BATCH_TOKENS] = {"batch-tokens", "N", TEXT, ON(CAPTURE),
                          "The most in a forward pass. Default: 4096"},
    [OPT_COLUMN] = {"column", "NAME", TEXT, ON(CAPTURE), "The column that has the data"},
    [OPT_CONCATENATE] = {"concatenate", "", FLAG, ON(CAPTURE),
                         "Join texts into full contexts. Default for a causal model"},
    [OPT_DOCUMENTS] = {"documents", "", FLAG, ON(CAPTURE), "Make each document a sample"},
    [OPT_SKIP_FAILED] = {"skip-failed", "", FLAG, ON(CAPTURE),
                         "Leave out unreadable images, and samples that give NaN"},
    [OPT_REVISION] = {"revision", "NAME", TEXT, ON(CAPTURE), "The model's branch, tag or commit"},
    [OPT_STORED_DTYPE] = {"stored-dtype", "NAME", TEXT, ON(CAPTURE),
                          "What activations are cast to"},
    [OPT_DEVICE] = {"device", "NAME", TEXT, ON(CAPTURE), "Default: a GPU if there is one"},
    [OPT_FORMAT] = {"format", "NAME", TEXT, ON(IMPORT),
                    "Such as files or subfolders. Default: what it recognises"},
    [OPT_KEEP_MASKED] = {"keep-masked", "", FLAG, ON(IMPORT),
                         "Also store the rows that llamascopium's mask leaves out"},
    [OPT_SQUEEZE] = {"squeeze", "", FLAG, ON(IMPORT), "Drop each tensor's first axis if it is 1"},
    [OPT_SQUEEZE_FIELDS] = {"squeeze-fields", "A,B", TEXT, ON(IMPORT), "The same, only for these"},
    [OPT_KEYS] = {"keys", "A,B", TEXT, ON(COPY), "The samples to copy. Default: all"},
    [OPT_LAYOUT] = {"layout", "KIND", TEXT, ON(COPY) | ON(IMPORT) | ON(CAPTURE),
                    "For a new location: rows, or samples to keep them whole"},
    [OPT_ENCODING] = {"encoding", "A=KIND", TEXT, ON(COPY) | ON(IMPORT) | ON(CAPTURE),
                      "Store fields as int8, int6 or int4; a copy also as plain. Alone, KIND is "
                      "for all that can be"},
    [OPT_DRY_RUN] = {"dry-run", "", FLAG, ON(COPY), "Write nothing, but estimate size and loss"},
    [OPT_DECODE] = {"decode", "", FLAG, ON(EXPORT), "Write encoded fields as plain tensors"},
    [OPT_GRACE] = {"grace", "SECONDS", SECONDS, ON(GC),
                   "Spare unpublished uploads for this long. Default: a week"},
    [OPT_MEMORY] = {"memory", "SIZE", SIZE, ON(COMPACT) | ON(SHUFFLE),
                    "Memory to work in. Default: 1G, or half of the free budget"},
    [OPT_PRESET] = {"preset", "NAME", TEXT, WAN | ON(BENCH),
                    "A Wan 2.1 14B recipe: h100, b200, gb200 or gb300"},
    [OPT_SAMPLES] = {"samples", "N", COUNT, ON(MOCK), "How many. Default: 1024"},
    [OPT_WIDTH] = {"width", "N", COUNT, ON(MOCK), "Values in an activation. Default: 768"},
    [OPT_TOKENS] = {"tokens", "N", COUNT, ON(MOCK) | ON(CAPTURE),
                    "In a mock's sample, by default 1024; or to capture in all, such as 100M"},
    [OPT_MODEL] = {"model", "NAME", TEXT, WAN, "wan2.1-1.3b or wan2.1-14b"},
    [OPT_HIDDEN] = {"hidden", "N", COUNT, ON(FLOPS), "The model's width"},
    [OPT_FFN] = {"ffn", "N", COUNT, ON(FLOPS), "Its feed-forward width"},
    [OPT_LAYERS] = {"layers", "N", COUNT, ON(FLOPS) | ON(CAPTURE),
                    "How many the model has; or which to capture, such as 6,9,last"},
    [OPT_LATENT] = {"latent", "FxHxW", TRIPLE, WAN, "Wan's latent. Default: 24x104x60"},
    [OPT_PACKED] = {"packed", "N", COUNT, WAN, "Wan samples in a pack. Default: 1"},
    [OPT_TEXT_TOKENS] = {"text-tokens", "N", COUNT, WAN,
                         "Text tokens of each Wan sample. Default: 512"},
    [OPT_LOADER] = {"loader", "KIND", TEXT, LOADERS,
                    "rows, samples or packs. Default: what the options and fields suggest"},
    [OPT_RANKS] = {"ranks", "N", COUNT, LOADERS, "Data ranks. Default: 1"},
    [OPT_BATCH_SIZE] = {"batch-size", "N", COUNT, LOADERS,
                        "For each data rank. Default: 4096 rows, or 1 sample"},
    [OPT_GLOBAL_BATCH_SIZE] = {"global-batch-size", "N", COUNT, LOADERS | ON(FLOPS),
                               "Over all data ranks; for flops, packs in a step"},
    [OPT_FIELDS] = {"fields", "A,B", TEXT, LOADERS | ON(SHUFFLE) | ON(IMPORT) | ON(COPY),
                    "Default: all. An import renames those given as OLD=NEW"},
    [OPT_SEED] = {"seed", "N", SEED, LOADERS | ON(MOCK) | ON(SHUFFLE), "Default: 0"},
    [OPT_DTYPE] = {"dtype", "NAME", DTYPE, LOADERS | ON(MOCK) | ON(CAPTURE),
                   "The dtype of floating-point fields, or of the model to capture"},
    [OPT_WINDOW] = {"window", "SIZE", SIZE, LOADERS, "How much is shuffled together. Default: 4G"},
    [OPT_BLOCK] = {"block", "SIZE", SIZE, LOADERS, "How much is read together. Default: 128K"},
    [OPT_NO_SHUFFLE] = {"no-shuffle", "", FLAG, LOADERS, "Serve in key order"},
    [OPT_KEEP_LAST] = {"keep-last", "", FLAG, LOADERS, "Keep an epoch's last, smaller batch"},
    [OPT_SKIP_FIRST] = {"skip-first", "N", COUNT, LOADERS, "Rows: leave out each sample's first"},
    [OPT_PAD] = {"pad", "A,B", TEXT, LOADERS,
                 "Samples: pad these fields instead of bucketing on them"},
    [OPT_MAX_TOKENS] = {"max-tokens", "N", COUNT, LOADERS, "Packs: the most tokens in each"},
    [OPT_BY] = {"by", "FIELD", TEXT, LOADERS, "Packs: the field whose rows are the tokens"},
    [OPT_PACKS_PER_STEP] = {"packs-per-step", "N", COUNT, LOADERS,
                            "Packs: how many, over all data ranks"},
    [OPT_EFFECTIVE_BATCH_SIZE] = {"effective-batch-size", "N", COUNT, LOADERS,
                                  "Packs: derive the budget from the samples of a step"},
    [OPT_MAX_SAMPLES] = {"max-samples", "N", COUNT, LOADERS, "Packs: the most samples in each"},
    [OPT_PADDED] = {"padded", "", FLAG, LOADERS, "Packs: count the longest sample for each"},
    [OPT_SKIP_OVERSIZE] = {"skip-oversize", "", FLAG, LOADERS,
                           "Packs: leave out samples beyond the budget"},
    [OPT_BALANCE] = {"balance", "COST", BALANCE, LOADERS,
                     "Packs: tokens, attention, or the length at which both cost alike"},
    [OPT_STACK] = {"stack", "A,B", TEXT, LOADERS, "Packs: fields that are not sequences"},
    [OPT_PATCH] = {"patch", "TxHxW", TRIPLE, LOADERS | WAN,
                   "Latents become tokens. Wan's is 1x2x2"},
    [OPT_PAD_MULTIPLE] = {"pad-multiple", "N", COUNT, LOADERS,
                          "Pad each sequence to a multiple of this"},
    [OPT_CONTEXT_PARALLEL] = {"context-parallel", "N", COUNT, LOADERS | ON(FLOPS),
                              "Ranks that share each sequence"},
    [OPT_GPUS] = {"gpus", "N", COUNT, ON(FLOPS), "GPUs that share a step. Default: 1"},
    [OPT_STEP_TIME] = {"step-time", "SECONDS", SECONDS, ON(FLOPS) | ON(BENCH),
                       "How long a training step takes"},
    [OPT_SECONDS] = {"seconds", "SECONDS", SECONDS, ON(BENCH), "How long to measure. Default: 3"},
};

const char *command_name(enum command_id command) {
    return commands[command].name;
}

const char *option_name(enum option_id option) {
    return options[option].name;
}

void split_names(char *text, struct names *names) {
    for (names->count = 0; text && names->count < COUNT_OF(names->items);)
        names->items[names->count++] = strsep(&text, ",");
}

static void print_entry(const char *dashes, const char *name, const char *values,
                        const char *help) {
    int width = 25 - (int)(strlen(dashes) + strlen(name));
    print_wrapped(help, (size_t)printf("  %s%s %-*s ", dashes, name, width, values));
}

void invocation_print_help(enum command_id only) {
    printf("Usage: latentctl [--socket PATH | --store DIR] %s [--json]\n\n",
           only < COMMANDS ? commands[only].name : "COMMAND");
    for (unsigned i = 0; i < COMMANDS; i++)
        if (only == COMMANDS || only == i)
            print_entry("", commands[i].name, commands[i].arguments, commands[i].summary);
    putchar('\n');
    for (size_t i = 0; i < OPTIONS; i++)
        if (options[i].commands & ON(only))
            print_entry("--", options[i].name, options[i].placeholder, options[i].help);
    if (only == COMMANDS)
        puts("\nA location is s3://, gs://, az:// or a path with a slash, and needs the Python\n"
             "package. show, keys, verify, rm, release, capture, import, plan and bench\n"
             "take one.");
    puts("\nExit codes: 0 done, 1 failed, 2 wrong usage, 3 no daemon.");
}

/* Gives the text after it, or NULL. */
static const char *read_number(const char *text, uint64_t low, uint64_t high, uint64_t *number) {
    char *end;
    errno = 0;
    *number = strtoull(text, &end, 10);
    return isdigit((unsigned char)*text) && !errno && *number >= low && *number <= high ? end
                                                                                        : NULL;
}

static bool read_whole(struct value *value, uint64_t low, uint64_t high) {
    const char *end = read_number(value->text, low, high, &value->number);
    return end && !*end;
}

static bool read_triple(struct value *value) {
    const char *next = value->text;
    for (int axis = 0; next && axis < 3; axis++) {
        if (axis && (!*next || !strchr("xX,", *next++)))
            return false;
        next = read_number(next, 1, UINT32_MAX, &value->triple[axis]);
    }
    return next && !*next;
}

static bool read_dtype(struct value *value) {
    static const char *const shorter[DTYPE_COUNT] = {
        [DTYPE_F16] = "f16", [DTYPE_BF16] = "bf16", [DTYPE_F32] = "f32", [DTYPE_F64] = "f64"};
    for (uint32_t dtype = DTYPE_F16; dtype <= DTYPE_F64; dtype++)
        if (!strcasecmp(value->text, shorter[dtype]) || !strcasecmp(value->text, dtype_name(dtype)))
            value->number = dtype;
    return value->number != DTYPE_NONE;
}

/* Gives what was expected, if the text is not that. */
static const char *read_value(enum kind kind, struct value *value) {
    char *end;
    switch (kind) {
    case COUNT:
        return read_whole(value, 1, UINT32_MAX) ? NULL : "a whole number from 1 to 4294967295";
    case SEED:
        return read_whole(value, 0, UINT64_MAX) ? NULL : "a whole number from 0";
    case SIZE:
        return text_parse_size(value->text, &value->number) && value->number ? NULL
                                                                             : "a size such as 4G";
    case SECONDS:
        value->real = strtod(value->text, &end);
        return !*end && value->real >= 1e-9 && value->real <= 1e9 ? NULL
                                                                  : "a positive number of seconds";
    case TRIPLE:
        return read_triple(value) ? NULL : "three positive numbers such as 1x2x2";
    case DTYPE:
        return read_dtype(value) ? NULL : "float16, bfloat16, float32 or float64";
    case BALANCE:
        value->number = strcmp(value->text, "attention") == 0;
        return value->number || strcmp(value->text, "tokens") == 0 ||
                       read_whole(value, 1, INT32_MAX)
                   ? NULL
                   : "tokens, attention or a length";
    default:
        return NULL;
    }
}

/* Goes on after a mistake, so that --json is known wherever it stands. */
static int read_options(struct invocation *call, int argc, char **argv, struct error *err) {
    struct option known[OPTIONS + 1] = {{0}};
    for (int i = 0; i < OPTIONS; i++)
        known[i] = (struct option){options[i].name, options[i].kind != FLAG, NULL, FIRST_FLAG + i};
    int code = CODE_OK;
    for (int flag; (flag = getopt_long(argc, argv, ":h", known, NULL)) != -1;) {
        if (flag == ':' || flag == '?') {
            code = FAIL(code ? NULL : err, CODE_INVALID, "%s %s", quote(argv[optind - 1]).text,
                        flag == ':' ? "needs a value" : "is not an option");
            continue;
        }
        int option = flag == 'h' ? OPT_HELP : flag - FIRST_FLAG;
        /* Heeding only the last would leave somebody with a right that was meant to be gone. */
        if (options[option].kind == PEOPLE && call->values[option].given)
            code = FAIL(code ? NULL : err, CODE_INVALID,
                        "--%s is given twice; list the names once, with commas between them",
                        options[option].name);
        call->values[option] =
            (struct value){.given = true, .text = optarg, .number = options[option].kind == FLAG};
    }
    return code;
}

/* Python reads those of a capture. */
static int read_values(struct invocation *call, struct error *err) {
    for (size_t i = 0; call->command != CAPTURE && i < OPTIONS; i++) {
        struct value *value = &call->values[i];
        const char *expected = value->given ? read_value(options[i].kind, value) : NULL;
        if (expected)
            return FAIL(err, CODE_INVALID, "--%s takes %s, not %s", options[i].name, expected,
                        quote(value->text).text);
    }
    return CODE_OK;
}

static int misplaced(size_t option, struct error *err) {
    struct phrase takers = {""};
    for (unsigned i = 0; i < COMMANDS; i++)
        if (options[option].commands & ON(i))
            phrase_list_add(&takers, commands[i].name);
    return FAIL(err, CODE_INVALID, "only %s %s --%s", takers.text,
                strchr(takers.text, ',') ? "take" : "takes", options[option].name);
}

int invocation_parse(struct invocation *call, int argc, char **argv, struct error *err) {
    const struct value *values = call->values;
    *call = (struct invocation){.command = COMMANDS};
    TRY(read_options(call, argc, argv, err));
    for (unsigned i = 0; optind < argc && i < COMMANDS; i++)
        if (strcmp(argv[optind], commands[i].name) == 0)
            call->command = i;
    TRY(read_values(call, err));
    if (optind < argc && call->command == COMMANDS)
        return FAIL(err, CODE_INVALID, "%s is not a command", quote(argv[optind]).text);
    if (values[OPT_HELP].given || values[OPT_VERSION].given)
        return CODE_OK;
    if (call->command == COMMANDS)
        return FAIL(err, CODE_INVALID, "a command is needed");
    bool by_preset = call->command == BENCH && values[OPT_PRESET].given;
    bool named = strcmp(commands[call->command].arguments, "NAME") == 0 && !by_preset;
    bool located = call->command == GC || (call->command == LS && argc - optind > 1);
    const char *pair = several[call->command];
    if (pair && argc - optind != 3 + (call->command == CAPTURE))
        return FAIL(err, CODE_INVALID, "%s takes %s", commands[call->command].name, pair);
    if (!pair && argc - optind != 1 + (named || located))
        return FAIL(err, CODE_INVALID, "%s takes %s", commands[call->command].name,
                    named       ? "the name of one dataset"
                    : located   ? "one location"
                    : by_preset ? "a name or --preset, not both"
                                : "no name");
    for (size_t i = 0; i < OPTIONS; i++)
        if (values[i].given && !(options[i].commands & ON(call->command)))
            return misplaced(i, err);
    if (values[OPT_SOCKET].given && values[OPT_STORE].given)
        return FAIL(err, CODE_INVALID, "give --socket or --store, not both");
    if (values[OPT_DROP_UNREADABLE].given && !values[OPT_REPAIR].given)
        return FAIL(err, CODE_INVALID, "--drop-unreadable needs --repair");
    call->name = argv[optind + 1];
    if (located && !strchr(call->name, '/'))
        return FAIL(err, CODE_INVALID,
                    "%s takes no name such as %s, but a location: s3://bucket/folder or ./folder",
                    commands[call->command].name, quote(call->name).text);
    call->new_name = pair ? argv[optind + 2] : NULL;
    call->target = call->command == CAPTURE ? argv[optind + 3] : NULL;
    if (call->command == QUOTA && strcmp(argv[optind + 2], "none") != 0 &&
        !(text_parse_size(argv[optind + 2], &call->quota_bytes) && call->quota_bytes))
        return FAIL(err, CODE_INVALID, "a quota is a size such as 500G, or none, not %s",
                    quote(argv[optind + 2]).text);
    return CODE_OK;
}

/* What to say for those of Python's options that have no flag of the same name. */
static const char *const rewordings[][2] = {{"set drop_last to false", "give --keep-last"},
                                            {"oversize=\"skip\"", "--skip-oversize"},
                                            {"the context axis", "--context-parallel"},
                                            {"force the removal", "give --force"},
                                            {"name a store", "give --store"},
                                            {"`keys` or ", ""},
                                            {", or leave the sample out with `keys`", ""},
                                            {"one out with `keys`, or the field", "the field out"},
                                            {"with follow=True", "that follow it"},
                                            {"rows(follow=True)", "a loader that follows it"},
                                            {"samples()", "a loader of samples"}};

/* Takes one word, rewording or quoted name, and gives its size. An option stands in backquotes,
 * before an equals sign, or bare if it has an underscore. */
static size_t reword_next(const char *text, char *out, size_t room) {
    for (size_t i = 0; i < COUNT_OF(rewordings); i++)
        if (strncmp(text, rewordings[i][0], strlen(rewordings[i][0])) == 0) {
            snprintf(out, room, "%s", rewordings[i][1]);
            return strlen(rewordings[i][0]);
        }
    size_t size = *text == '\'' ? 1 + strcspn(text + 1, "'") : 0;
    size = max_u64(size + strspn(text + size, "abcdefghijklmnopqrstuvwxyz_-`'"), 1);
    size_t marks = *text == '`' && size > 2 && text[size - 1] == '`';
    char name[32];
    snprintf(name, sizeof name, "%.*s", (int)(size - 2 * marks), text + marks);
    bool is_option = marks || text[size] == '=' || strchr(name, '_');
    for (char *joint; (joint = strchr(name, '_'));)
        *joint = '-';
    snprintf(out, room, "%.*s", (int)size, text);
    for (size_t i = 0; is_option && i < OPTIONS; i++)
        if (strcmp(name, options[i].name) == 0)
            snprintf(out, room, "--%s", name);
    return size;
}

void reword_with_flags(const char *message, char *out, size_t capacity) {
    for (*out = '\0'; *message;)
        message += reword_next(message, out + strlen(out), capacity - strlen(out));
}
