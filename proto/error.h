/* The one error convention: return a code, and fill a caller-owned message that names the remedy.
 */
#pragma once

/* These numbers travel on the wire and equal the public latentd_status. Only append. */
enum code {
    CODE_OK = 0,
    CODE_END = 1,
    CODE_INVALID = 2,
    CODE_NOT_FOUND = 3,
    CODE_CONFLICT = 4,
    CODE_BUDGET = 5,
    CODE_NO_MEMORY = 6,
    CODE_IO = 7,
    CODE_DAMAGED = 8,
    CODE_UNAVAILABLE = 9,
    CODE_TIMEOUT = 10,
    CODE_INTERRUPTED = 11,
    CODE_BUSY = 12,
    CODE_PROTOCOL = 13,
    CODE_FORKED = 14,
    CODE_DENIED = 15,
    CODE_QUOTA = 16,
    CODES,

    /* Outcomes inside the daemon. They have no message, and never reach a client. */
    CODE_NOT_CACHED,  /* Too much of the data is out of the page cache to go on mapping it. */
    CODE_LOADING,     /* A block is still being read. */
    CODE_UNCOMMITTED, /* A follower's next window is not whole yet. */
    CODE_NO_ROOM,     /* A size limit has no room until followers move on. */
};

#define ERROR_MESSAGE_BYTES 1020

struct error {
    int code;
    char message[ERROR_MESSAGE_BYTES];
};

/* Each of these does nothing when `err` is NULL. */
__attribute__((format(printf, 3, 4))) void error_set(struct error *err, int code,
                                                     const char *format, ...);
/* Appends ": " and the text of errno. */
__attribute__((format(printf, 3, 4))) void error_set_errno(struct error *err, int code,
                                                           const char *format, ...);
/* Puts context and ": " before the message that `err` already holds. */
__attribute__((format(printf, 2, 3))) void error_prefix(struct error *err, const char *format, ...);

#define FAIL(err, code, ...) (error_set((err), (code), __VA_ARGS__), (code))
#define FAIL_ERRNO(err, ...) (error_set_errno((err), CODE_IO, __VA_ARGS__), CODE_IO)
#define FAIL_MEMORY(err) FAIL((err), CODE_NO_MEMORY, "out of memory in %s", __func__)

#define TRY(call)              \
    do {                       \
        int tried_ = (call);   \
        if (tried_ != CODE_OK) \
            return tried_;     \
    } while (0)
