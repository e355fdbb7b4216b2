/* What the programs share with the helper. src/records/event.rs and src/kernel/settings.rs have the same layouts. A
 * change to any of it needs a new LAYOUT in src/kernel/pins.rs, since the maps outlive the helper. */

#pragma once

#include "kernel.h"

/* An event is this head and then parts, each after its own head. */
struct event {
    u64 began, ended;
    s64 result;
    u64 arguments[4];
    u32 marks, number;
    u32 pid, parent, login_user, session;
    u32 uid, gid, euid, suid, fsuid, egid, sgid, fsgid;
    char name[16];
};

enum {
    MARK_32_BIT = 1 << 0,
    MARK_NO_RESULT = 1 << 1,
    MARK_EXEC = 1 << 2,
    MARK_IN_CONTAINER = 1 << 3,
    /* No call, but text that was written to a log. `result` is how much more of it could not be taken. */
    MARK_LOG_TEXT = 1 << 4,
    /* No call, but what a program has told the audit subsystem. `number` is its type. */
    MARK_MESSAGE = 1 << 5,
};

struct part {
    u8 kind, marks;
    u16 length;
};

enum {
    PART_PROGRAM = 1,
    PART_TERMINAL,
    PART_FOLDER,
    PART_CGROUP,
    /* The next part is its name. */
    PART_FILE,
    PART_NAME,
    PART_PEER,
    PART_LOCAL_END,
    PART_OLD_IDS,
    PART_OLD_LOGIN,
    PART_MODULE,
    PART_RING_OPERATION,
    PART_ARGUMENT_COUNT,
    PART_TEXT,
};

enum { PART_IS_CUT = 1, PART_IS_DELETED = 2, PART_IS_NAMED_BY_USER = 4 };
enum { FILE_USED, FILE_CREATED, FILE_DELETED, FILE_ONLY_NAMED };

/* `inode` is zero if there is no such file yet. */
struct file_facts {
    u64 inode;
    u32 device, mode, owner, group, special_device, role;
};

struct local_end {
    u16 family, protocol, port;
    u8 address[16];
};

enum { CALLS_FOR_EACH_ABI = 1024, RING_OPERATIONS = 128 };

/* What to do about a call. */
enum {
    RECORD = 1 << 0,
    /* Even if it is not recorded as such, note its files: a hook may have it recorded. */
    WATCH = 1 << 1,
    NEVER_RETURNS = 1 << 2,
    WRITES_BUFFER = 1 << 3,
    WRITES_VECTOR = 1 << 4,
};

enum {
    HAS_LOGS = 1 << 0,
    RECORDS_NETWORK = 1 << 1,
    FILTERS_PATHS = 1 << 2,
    ONLY_LISTED_PATHS = 1 << 3,
    FILTERS_USERS = 1 << 4,
    ONLY_LISTED_USERS = 1 << 5,
    FILTERS_CGROUPS = 1 << 6,
    ONLY_LISTED_CGROUPS = 1 << 7,
};

struct settings {
    /* It changes whenever the rules may have. */
    u32 version;
    u16 options, exec_number;
    /* The system call that does the same as each operation of io_uring. */
    u16 ring_calls[RING_OPERATIONS];
    u8 treatments[2 * CALLS_FOR_EACH_ABI];
};

struct {
    NUMBER(type, MAP_ARRAY);
    NUMBER(max_entries, 1);
    TYPE(key, u32);
    TYPE(value, struct settings);
} settings SECTION(".maps");

/* The helper keeps words of its own after these. */
enum { WORD_IS_ASLEEP, WORD_DROPPED, WORD_PROBES, WORD_HELPER, WORD_HELPER_SINCE, WORD_NODE, WORD_NODE_SINCE };

struct {
    NUMBER(type, MAP_ARRAY);
    NUMBER(max_entries, 16);
    TYPE(key, u32);
    TYPE(value, u64);
} words SECTION(".maps");

/* The helper sets its size. */
struct {
    NUMBER(type, MAP_RING);
    NUMBER(max_entries, 1 << 24);
} events SECTION(".maps");

/* `events` is never empty while the node has yet to commit, so it cannot wake anyone. */
struct {
    NUMBER(type, MAP_RING);
    NUMBER(max_entries, 1 << 16);
} bell SECTION(".maps");

enum { UNLISTED, IGNORED, WANTED };
enum { RULE_BYTES = 256, MAX_RULES = 2048 };

struct rule {
    u32 bits;
    u8 text[RULE_BYTES];
};

#define RULES(name)                                                                                                    \
    struct {                                                                                                           \
        NUMBER(type, MAP_TRIE);                                                                                        \
        NUMBER(map_flags, NOT_PREALLOCATED);                                                                           \
        NUMBER(max_entries, MAX_RULES);                                                                                \
        TYPE(key, struct rule);                                                                                        \
        TYPE(value, u8);                                                                                               \
    } name SECTION(".maps")

RULES(paths);
RULES(logs);
RULES(cgroups);

struct {
    NUMBER(type, MAP_HASH);
    NUMBER(max_entries, MAX_RULES);
    TYPE(key, u32);
    TYPE(value, u8);
} users SECTION(".maps");

INLINE const struct settings *current_settings(void)
{
    u32 only = 0;
    return look_up(&settings, &only);
}

INLINE u16 options(void)
{
    const struct settings *current = current_settings();
    return current ? current->options : 0;
}

INLINE u64 word(u32 index)
{
    const u64 *value = look_up(&words, &index);
    return value ? *value : 0;
}

INLINE void set_word(u32 index, u64 to)
{
    u64 *value = look_up(&words, &index);
    if (value)
        *value = to;
}

INLINE void count(u32 index)
{
    u64 *value = look_up(&words, &index);
    if (value)
        __sync_fetch_and_add(value, 1);
}
