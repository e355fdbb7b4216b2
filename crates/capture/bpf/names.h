/* The full names of files and cgroups, from the kernel's own objects, and the rules that they fall under. */

#pragma once

#include "shared.h"

enum { NAME_BYTES = 2048, COMPONENT_BYTES = 255, MAX_DEPTH = 256 };
/* A lookup puts a rule's `bits` in front of the name, and reads a whole rule's length. */
enum { NAME_BEGIN = 4, NAME_END = NAME_BEGIN + NAME_BYTES };

/* It is written from its end, as the walk goes up. The verifier does not follow what is in a map, so keeping the walk's
 * state here makes it quick to verify. */
struct name {
    void *place;
    struct mount *mount;
    u32 start, marks;
    u8 text[NAME_END + RULE_BYTES + 4];
};

INLINE void begin_name(struct name *name, void *place)
{
    name->place = place;
    name->start = NAME_END;
    name->marks = PART_IS_CUT;
    name->text[NAME_END] = 0;
}

INLINE long end_name(struct name *name)
{
    name->marks &= ~(u32)PART_IS_CUT;
    if (name->start == NAME_END) {
        name->start = NAME_END - 1;
        name->text[NAME_END - 1] = '/';
    }
    return STOP;
}

INLINE long prepend(struct name *name, const void *component, u64 length)
{
    u64 room = name->start - length - 1 - NAME_BEGIN;
    OPAQUE(length);
    OPAQUE(room);
    if (length > COMPONENT_BYTES || room >= NAME_BYTES)
        return STOP;
    name->text[NAME_BEGIN + room] = '/';
    read_kernel(&name->text[NAME_BEGIN + room + 1], length, component);
    name->start = NAME_BEGIN + (u32)room;
    return GO_ON;
}

static long climb_folder(u32 step, struct name **context)
{
    (void)step;
    struct name *name = *context;
    struct dentry *entry = name->place;
    struct mount *mount = name->mount;
    if (entry == READ(mount->mnt.mnt_root)) {
        name->mount = READ(mount->mnt_parent);
        name->place = READ(mount->mnt_mountpoint);
        return name->mount == mount ? end_name(name) : GO_ON;
    }
    name->place = READ(entry->d_parent);
    if (prepend(name, READ(entry->d_name.name), READ(entry->d_name.len)) == STOP)
        return STOP;
    /* A file in no folder, as memfd_create makes. */
    return name->place == entry ? end_name(name) : GO_ON;
}

INLINE struct mount *mount_of(struct vfsmount *mounted)
{
    u64 address = (u64)mounted;
    read_kernel(&address, sizeof address, &address);
    return (struct mount *)(address - OFFSET_OF(struct mount, mnt));
}

/* As seen from the root of its mount namespace. */
FUNCTION void name_file(struct name *name, struct vfsmount *mounted, struct dentry *entry)
{
    begin_name(name, entry);
    name->mount = mount_of(mounted);
    entry = name->place;
    if (!READ(entry->d_hash.pprev) && entry != READ(name->mount->mnt.mnt_root))
        name->marks |= PART_IS_DELETED;
    repeat(MAX_DEPTH, climb_folder, &name, 0);
}

static long climb_cgroup(u32 step, struct name **context)
{
    (void)step;
    struct name *name = *context;
    struct kernfs_node *node = name->place;
    if (HAS_FIELD(node->parent))
        name->place = READ(node->parent);
    else
        name->place = READ(((struct kernfs_node___renamed *)node)->__parent);
    if (!name->place)
        return end_name(name);
    u8 *component = &name->text[NAME_END + 1];
    long length = read_kernel_string(component, COMPONENT_BYTES + 1, READ(node->name));
    return length > 0 ? prepend(name, component, (u64)length - 1) : STOP;
}

FUNCTION void name_cgroup(struct name *name)
{
    begin_name(name, current_task()->cgroups->dfl_cgrp->kn);
    repeat(MAX_DEPTH, climb_cgroup, &name, 0);
}

/* Takes a string of the kernel's as it is. Says whether there was any. */
FUNCTION bool copy_name(struct name *name, const char *text)
{
    long size = read_kernel_string(name->text, NAME_BYTES + 1, text);
    if (size <= 1)
        return 0;
    /* Such a name lies at the buffer's beginning, and `start` is its length. */
    name->place = NULL;
    name->mount = NULL;
    name->start = (u32)size - 1;
    name->marks = size > NAME_BYTES ? PART_IS_CUT : 0;
    return 1;
}

/* The longest rule that fits decides. Of a name that is cut, the beginning is not known. */
INLINE u8 rule_for(void *rules, struct name *name)
{
    u64 before = name->start - NAME_BEGIN;
    OPAQUE(before);
    if ((name->marks & PART_IS_CUT) || before >= NAME_BYTES)
        return WANTED;
    struct rule *key = (struct rule *)&name->text[before];
    key->bits = RULE_BYTES * 8;
    const u8 *verdict = look_up(rules, key);
    return verdict ? *verdict : UNLISTED;
}

/* Whoever has a user namespace can mount any folder under any name. */
INLINE bool is_named_by_host(const struct name *name)
{
    struct mnt_namespace *namespace = READ(name->mount->mnt_ns);
    struct user_namespace *owner = READ(namespace->user_ns);
    return !(name->marks & PART_IS_CUT) && owner && READ(owner->level) == 0;
}
