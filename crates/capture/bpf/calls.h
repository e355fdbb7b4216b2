/* What is known of the call that a thread is in. Hooks add to it, and the call's end makes an event of it. */

#pragma once

#include "names.h"

enum { MAX_FILES = 3, ADDRESS_BYTES = 128, MODULE_BYTES = 56 };

/* What hooks have found. */
enum {
    /* It is recorded although its call is not listed. */
    FOUND_NETWORK = 1 << 0,
    /* These five are recorded whatever the lists and the filters say. */
    FOUND_EXEC = 1 << 1,
    FOUND_NEW_IDS = 1 << 2,
    FOUND_LOGIN = 1 << 3,
    FOUND_MODULE = 1 << 4,
    FOUND_LOG = 1 << 5,
    FOUND_IGNORED_FILE = 1 << 6,
    FOUND_WANTED_FILE = 1 << 7,
    FOUND_BARE_NAME = 1 << 8,
    FOUND_VITAL = FOUND_EXEC | FOUND_NEW_IDS | FOUND_LOGIN | FOUND_MODULE,
};

struct call {
    /* Zero outside a call. */
    u64 began;
    u64 arguments[4];
    u32 number, marks, treatment, found;
    /* One more than the operation, if this is io_uring's. */
    u32 ring_operation;
};

struct noted_file {
    struct file_facts facts;
    /* Tells one file or name from another. */
    const void *object;
    struct name name;
};

struct notes {
    struct call call;
    /* The system call that has submitted the operation in `call`. */
    struct call outer_call;
    u32 file_count, address_length, argument_count;
    u32 old_ids[4], old_login[2];
    struct sock *socket;
    u8 address[ADDRESS_BYTES];
    char module[MODULE_BYTES];
    /* Whether the filters want this thread's cgroup, as of that cgroup and those settings. */
    u64 judged_cgroup;
    u32 judged_version, is_cgroup_wanted;
    struct noted_file files[MAX_FILES];
};

struct {
    NUMBER(type, MAP_TASKS);
    NUMBER(map_flags, NOT_PREALLOCATED);
    TYPE(key, int);
    TYPE(value, struct notes);
} threads SECTION(".maps");

INLINE bool is_process(const struct task_struct *task, u32 id_word)
{
    /* A process that has been given the id since then began later. */
    return (u32)task->tgid == word(id_word) && task->group_leader->start_time <= word(id_word + 1);
}

/* Each of their calls would cause the next. */
INLINE bool is_ours(const struct task_struct *task)
{
    return is_process(task, WORD_HELPER) || is_process(task, WORD_NODE);
}

INLINE u32 treatment_of(u64 number, bool is_32_bit)
{
    const struct settings *current = current_settings();
    /* The x32 ABI has the usual numbers, with this bit set. */
    number &= ~0x40000000ull;
    OPAQUE(number);
    if (!current || number >= CALLS_FOR_EACH_ABI)
        return 0;
    return current->treatments[number + (is_32_bit ? CALLS_FOR_EACH_ABI : 0)];
}

/* If the kernel has no memory for them, the event counts as dropped. */
INLINE struct notes *notes_to_begin(void)
{
    struct notes *notes = task_storage(&threads, current_task(), NULL, CREATE_IF_ABSENT);
    if (!notes)
        count(WORD_DROPPED);
    return notes;
}

INLINE struct notes *notes_in_call(void)
{
    struct notes *notes = task_storage(&threads, current_task(), NULL, 0);
    return notes && notes->call.began ? notes : NULL;
}

INLINE void end_call(struct notes *notes)
{
    notes->call.began = 0;
    notes->file_count = 0;
    notes->address_length = 0;
    notes->socket = NULL;
}

INLINE void begin_call(struct notes *notes, u32 number, bool is_32_bit)
{
    end_call(notes);
    notes->call = (struct call){
        .began = monotonic_nanos(),
        .number = number,
        .marks = is_32_bit ? MARK_32_BIT : 0,
        .treatment = treatment_of(number, is_32_bit),
    };
}

/* For a hook that wants the call recorded, listed or not. NULL in the kernel's own work. */
FUNCTION struct notes *notes_of_any_call(void)
{
    struct task_struct *task = current_task();
    struct notes *notes = notes_in_call();
    if (notes || (task->flags & (PF_KTHREAD | PF_IO_WORKER)) || !task->mm)
        return notes;
    const struct pt_regs *registers = registers_of(task);
    long number = call_number(registers);
    if (number < 0 || !(notes = notes_to_begin()))
        return NULL;
    begin_call(notes, (u32)number, is_32_bit_call(task));
    read_arguments(notes->call.arguments, registers, is_32_bit_call(task));
    return notes;
}

INLINE void judge_file(struct notes *notes, struct name *name)
{
    u16 set = options();
    bool is_ignored = 0;
    if ((set & FILTERS_PATHS) && is_named_by_host(name)) {
        u8 verdict = rule_for(&paths, name);
        is_ignored = verdict == IGNORED || (verdict == UNLISTED && (set & ONLY_LISTED_PATHS));
    }
    notes->call.found |= is_ignored ? FOUND_IGNORED_FILE : FOUND_WANTED_FILE;
}

FUNCTION void read_facts(struct file_facts *facts, struct dentry *entry)
{
    struct inode *inode = READ(entry->d_inode);
    facts->inode = 0;
    if (!inode)
        return;
    struct super_block *file_system = READ(inode->i_sb);
    facts->inode = READ(inode->i_ino);
    facts->device = READ(file_system->s_dev);
    facts->mode = READ(inode->i_mode);
    facts->owner = READ(inode->i_uid.val);
    facts->group = READ(inode->i_gid.val);
    facts->special_device = READ(inode->i_rdev);
}

/* NULL if there is no room. */
INLINE struct noted_file *next_file(struct notes *notes)
{
    u64 index = notes->file_count;
    OPAQUE(index);
    if (index >= MAX_FILES)
        return NULL;
    OPAQUE(index);
    return &notes->files[index];
}

INLINE struct noted_file *noted_already(struct notes *notes, const void *object)
{
#pragma unroll
    for (u32 index = 0; index < MAX_FILES; index++)
        if (index < notes->file_count && notes->files[index].object == object)
            return &notes->files[index];
    return NULL;
}

FUNCTION void note_file(struct vfsmount *mounted, struct dentry *entry, u32 role)
{
    struct notes *notes = notes_in_call();
    if (!notes)
        return;
    /* An open that creates or truncates passes two hooks. Only the second finds the inode. */
    struct noted_file *file = role == FILE_USED ? noted_already(notes, entry) : NULL;
    if (!file) {
        if (!(file = next_file(notes)))
            return;
        notes->file_count++;
        file->object = entry;
        file->facts.role = role;
        name_file(&file->name, mounted, entry);
        judge_file(notes, &file->name);
    }
    read_facts(&file->facts, entry);
}

/* A name as the program gave it, from the kernel's copy. No filter applies, since `..` or a link may lead anywhere. */
FUNCTION void note_bare_name(struct notes *notes, const char *text)
{
    struct noted_file *file = noted_already(notes, text) ? NULL : next_file(notes);
    if (!file || !copy_name(&file->name, text))
        return;
    notes->file_count++;
    file->object = text;
    file->facts = (struct file_facts){.role = FILE_ONLY_NAMED};
    notes->call.found |= FOUND_BARE_NAME;
}

INLINE u8 rule_for_user(u32 user)
{
    const u8 *verdict = look_up(&users, &user);
    return verdict ? *verdict : UNLISTED;
}

FUNCTION bool is_user_wanted(void)
{
    const struct task_struct *task = current_task();
    u32 login_user = task->loginuid.val;
    u8 real = rule_for_user(task->cred->uid.val), effective = rule_for_user(task->cred->euid.val);
    u8 by_login = login_user == (u32)NO_LOGIN ? real : rule_for_user(login_user);
    if (options() & ONLY_LISTED_USERS)
        return real == WANTED || effective == WANTED || by_login == WANTED;
    return real != IGNORED || effective != IGNORED || by_login != IGNORED;
}

FUNCTION bool is_cgroup_wanted(struct notes *notes, struct name *name)
{
    const struct settings *current = current_settings();
    u64 cgroup = current_task()->cgroups->dfl_cgrp->kn->id;
    if (current && (notes->judged_cgroup != cgroup || notes->judged_version != current->version)) {
        name_cgroup(name);
        u8 verdict = rule_for(&cgroups, name);
        notes->is_cgroup_wanted = verdict == WANTED || (verdict == UNLISTED && !(current->options & ONLY_LISTED_CGROUPS));
        notes->judged_cgroup = cgroup;
        notes->judged_version = current->version;
    }
    return notes->is_cgroup_wanted;
}

/* `spare` is room for a name. */
INLINE bool is_to_be_recorded(struct notes *notes, struct name *spare)
{
    u32 found = notes->call.found;
    u16 set = options();
    if (found & FOUND_VITAL)
        return 1;
    if (!(notes->call.treatment & RECORD) && !(found & FOUND_NETWORK))
        return 0;
    if ((found & FOUND_IGNORED_FILE) && !(found & FOUND_WANTED_FILE))
        return 0;
    if ((set & FILTERS_USERS) && !is_user_wanted())
        return 0;
    return !(set & FILTERS_CGROUPS) || is_cgroup_wanted(notes, spare);
}
